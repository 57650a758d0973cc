"""TensorFlow training whose result does not depend on the number of devices.

The names in `__all__` are the public interface; the modules below this one are not. Import
samestep before TensorFlow or Keras: some speed settings are read when TensorFlow is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

from samestep.cluster import settings
from samestep.errors import InputError, SamestepError, SamestepWarning

if TYPE_CHECKING:
    from samestep.exporting.keras_model import export
    from samestep.script.enabling import enable, status
    from samestep.text.tokenizer import Tokenizer
    from samestep.trainer.trainer import Trainer
    from samestep.trainer.verify import verify

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "SamestepError",
    "SamestepWarning",
    "Tokenizer",
    "Trainer",
    "enable",
    "export",
    "status",
    "verify",
]

# Loaded on first use, so that `import samestep` does not import TensorFlow.
_HOMES = {
    "Tokenizer": "samestep.text.tokenizer",
    "Trainer": "samestep.trainer.trainer",
    "enable": "samestep.script.enabling",
    "export": "samestep.exporting.keras_model",
    "status": "samestep.script.enabling",
    "verify": "samestep.trainer.verify",
}

settings.apply()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
