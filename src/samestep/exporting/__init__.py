"""Writing a model as a SavedModel for TensorFlow Serving.

The package is not called `export`, because `samestep.export` is the public function.
"""

from samestep.compat import versions

versions.require_recent_keras("Exporting")
