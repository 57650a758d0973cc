"""The private names of TensorFlow and Keras that `samestep check` wraps or looks for, as text.

A name is written "module:attribute", as it is in the newest tested release. `OLDER` has its earlier
spellings. This module runs in the interpreter of the script that is checked, so it may import only
the standard library. tests/compat/test_probe_names.py resolves every name.
"""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

from samestep.compat import versions

WORKING_VERSIONS = "TensorFlow 2.15 to {}.{} with Keras 2.15 to {}.{}".format(
    *versions.TESTED["TensorFlow"][1], *versions.TESTED["Keras"][1]
)

_TF = "tensorflow.python."
_FUNCTION = _TF + "eager.polymorphic_function."

# What the probe wraps, as "module:attribute". A key may stand for the same thing in several APIs.
HOOKS: dict[str, list[str]] = {
    "create op": [_TF + "framework.ops:Graph._create_op_internal"],
    "copy tensor": [_TF + "framework.ops:_EagerTensorBase._copy"],
    "fast op": [_TF + "pywrap_tfe:TFE_Py_FastPathExecute"],
    "call function": [_FUNCTION + "atomic_function:AtomicFunction.call_flat"],
    "define function": [_FUNCTION + "polymorphic_function:Function.__init__"],
    "trace function": [_FUNCTION + "polymorphic_function:Function.__call__"],
    "convert function": [_TF + "autograph.impl.api:_convert_actual"],
    "make session": [_TF + "client.session:BaseSession.__init__"],
    "run session": [_TF + "client.session:BaseSession._do_run"],
    "session callable": [_TF + "client.session:BaseSession._make_callable_from_options"],
    "close session": [_TF + "client.session:BaseSession.close"],
    "make variable": [_TF + "ops.resource_variable_ops:BaseResourceVariable.__init__"],
    "mirror variable": [_TF + "distribute.values:DistributedVariable.__init__"],
    "ref variables": [_TF + "ops.resource_variables_toggle:disable_resource_variables"],
    "v1 control flow": [_TF + "ops.control_flow_v2_toggles:disable_control_flow_v2"],
    "import graph": [_TF + "framework.importer:import_graph_def"],
    "graph mode": [_TF + "framework.ops:disable_eager_execution"],
    "enter tape": [_TF + "eager.backprop:GradientTape.__enter__"],
    "tape gradient": [_TF + "eager.backprop:GradientTape.gradient"],
    "graph gradient": [_TF + "ops.gradients_util:_GradientsHelper"],
    "mirror": [_TF + "distribute.mirrored_strategy:MirroredExtended.__init__"],
    "one device": [_TF + "distribute.one_device_strategy:OneDeviceExtended.__init__"],
    "merge call": [_TF + "distribute.mirrored_run:_MirroredReplicaContext._merge_call"],
    "launch": [_TF + "distribute.distribute_lib:StrategyBase.run"],
    "local devices": [_TF + "client.device_lib:list_local_devices"],
    "reduce": [_TF + "distribute.distribute_lib:StrategyBase.reduce"],
    "local results": [_TF + "distribute.distribute_lib:StrategyBase.experimental_local_results"],
    "dataset function": [
        _TF + "distribute.distribute_lib:StrategyBase.distribute_datasets_from_function"
    ],
    "nccl": [_TF + "ops.nccl_ops:_apply_all_reduce"],
    "make saver": [_TF + "training.saver:Saver.__init__"],
    "saver save": [_TF + "training.saver:Saver.save"],
    "saver restore": [_TF + "training.saver:Saver.restore"],
    "make checkpoint": [_TF + "checkpoint.checkpoint:TrackableSaver.__init__"],
    "checkpoint save": [_TF + "checkpoint.checkpoint:TrackableSaver.save"],
    "checkpoint restore": [_TF + "checkpoint.checkpoint:TrackableSaver.restore"],
    "find checkpoint": [_TF + "checkpoint.checkpoint_management:get_checkpoint_state"],
    "make optimizer": [
        _TF + "training.optimizer:Optimizer.__init__",
        "keras.src.optimizers.base_optimizer:BaseOptimizer.__init__",
        "tf_keras.src.optimizers.optimizer:_BaseOptimizer.__init__",
        "tf_keras.src.optimizers.legacy.optimizer_v2:OptimizerV2.__init__",
    ],
    "apply gradients": [
        _TF + "training.optimizer:Optimizer.apply_gradients",
        _TF + "training.experimental.loss_scale_optimizer:"
        "MixedPrecisionLossScaleOptimizer.apply_gradients",
        "keras.src.optimizers.base_optimizer:BaseOptimizer.apply_gradients",
        "tf_keras.src.optimizers.optimizer:Optimizer.apply_gradients",
        "tf_keras.src.optimizers.legacy.optimizer_v2:OptimizerV2.apply_gradients",
        "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizer.apply_gradients",
        "tf_keras.src.mixed_precision.loss_scale_optimizer:LossScaleOptimizerV3.apply_gradients",
    ],
    "apply": ["keras.src.optimizers.base_optimizer:BaseOptimizer.apply"],
    "make layer": [
        "keras.src.layers.layer:Layer.__init__",
        "keras.src.losses.loss:Loss.__init__",
        "tf_keras.src.engine.base_layer:Layer.__init__",
        "tf_keras.src.engine.base_layer_v1:Layer.__init__",
        "tf_keras.src.losses:Loss.__init__",
    ],
    "call layer": [
        "keras.src.layers.layer:Layer.__call__",
        "tf_keras.src.engine.base_layer:Layer.__call__",
        "tf_keras.src.engine.base_layer_v1:Layer.__call__",
    ],
    "call loss": ["keras.src.losses.loss:Loss.__call__", "tf_keras.src.losses:Loss.__call__"],
    "add weight": [
        "keras.src.layers.layer:Layer.add_weight",
        "tf_keras.src.engine.base_layer:Layer.add_weight",
        "tf_keras.src.engine.base_layer_v1:Layer.add_weight",
    ],
    "keras variable": ["keras.src.backend.tensorflow.ops.core:Variable._initialize"],
    "add loss": [
        "keras.src.layers.layer:Layer.add_loss",
        "tf_keras.src.engine.base_layer:Layer.add_loss",
    ],
    "mode layer": [
        "keras.src.layers.normalization.batch_normalization:BatchNormalization.call",
        "keras.src.layers.regularization.dropout:Dropout.call",
        "keras.src.layers.regularization.alpha_dropout:AlphaDropout.call",
        "keras.src.layers.regularization.gaussian_dropout:GaussianDropout.call",
        "keras.src.layers.regularization.gaussian_noise:GaussianNoise.call",
        "tf_keras.src.layers.normalization.batch_normalization:BatchNormalizationBase.call",
        "tf_keras.src.layers.regularization.dropout:Dropout.call",
        "tf_keras.src.layers.regularization.alpha_dropout:AlphaDropout.call",
        "tf_keras.src.layers.regularization.gaussian_dropout:GaussianDropout.call",
        "tf_keras.src.layers.regularization.gaussian_noise:GaussianNoise.call",
    ],
    "mean metric": [
        "keras.src.metrics.reduction_metrics:Mean.update_state",
        "tf_keras.src.metrics.base_metric:Reduce.update_state",
    ],
    "policy": [
        "keras.src.dtype_policies.dtype_policy:set_dtype_policy",
        "keras.src.backend.config:set_floatx",
        "tf_keras.src.mixed_precision.policy:set_global_policy",
        "tf_keras.src.backend_config:set_floatx",
    ],
    "set weights": [
        "keras.src.layers.layer:Layer.set_weights",
        "tf_keras.src.engine.base_layer:Layer.set_weights",
    ],
    "compile": [
        "keras.src.trainers.trainer:BaseTrainer.compile",
        "tf_keras.src.engine.training:Model.compile",
    ],
    **{
        method: [
            f"keras.src.backend.tensorflow.trainer:Trainer.{method}",
            f"tf_keras.src.engine.training:Model.{method}",
            f"tf_keras.src.engine.training_v1:Model.{method}",
        ]
        for method in ("fit", "evaluate", "predict")
    },
    "reset metrics": [
        "keras.src.trainers.trainer:BaseTrainer.reset_metrics",
        "tf_keras.src.engine.training:Model.reset_metrics",
    ],
    "keras save": [
        "keras.src.saving.saving_api:save_model",
        "keras.src.saving.saving_api:save_weights",
        "tf_keras.src.saving.saving_api:save_model",
        "tf_keras.src.saving.saving_api:save_weights",
    ],
    "keras load weights": [
        "keras.src.saving.saving_api:load_weights",
        "tf_keras.src.saving.saving_api:load_weights",
    ],
    "keras load model": [
        "keras.src.saving.saving_api:load_model",
        "tf_keras.src.saving.saving_api:load_model",
    ],
}

FILE_IO = _TF + "lib.io._pywrap_file_io"
_IO, _DATA = _TF + "ops.gen_io_ops:", _TF + "ops.gen_dataset_ops:"
_MORE_DATA, _SUMMARY = _TF + "ops.gen_experimental_dataset_ops:", _TF + "ops.gen_summary_ops:"

# Ops that name files, and the use of each such argument. To "save" is to write a model or its log,
# and a "prefix" is what the names of a checkpoint's files begin with.
FILE_OPS: dict[str, dict[str, str]] = {
    _IO + "save_v2": {"prefix": "save"},
    _IO + "save": {"filename": "save"},
    _IO + "save_slices": {"filename": "save"},
    _IO + "restore_v2": {"prefix": "prefix"},
    _IO + "merge_v2_checkpoints": {"checkpoint_prefixes": "save", "destination_prefix": "save"},
    _IO + "write_file": {"filename": "write"},
    _IO + "read_file": {"filename": "read"},
    _IO + "matching_files": {"pattern": "pattern"},
    _DATA + "tf_record_dataset": {"filenames": "read"},
    _DATA + "tf_record_dataset_v2": {"filenames": "read"},
    _DATA + "text_line_dataset": {"filenames": "read"},
    _DATA + "fixed_length_record_dataset_v2": {"filenames": "read"},
    _DATA + "cache_dataset": {"filename": "write"},
    _DATA + "cache_dataset_v2": {"filename": "write"},
    _MORE_DATA + "csv_dataset_v2": {"filenames": "read"},
    _MORE_DATA + "snapshot_dataset_v2": {"path": "write"},
    _MORE_DATA + "dataset_to_tf_record": {"filename": "write"},
    _SUMMARY + "create_summary_file_writer": {"logdir": "save"},
}

# Python functions that hand a path straight to C++: the argument's position, its name and its use.
FILE_CALLS: dict[str, tuple[int, str, str]] = {
    _TF + "lib.io.tf_record:TFRecordWriter.__init__": (1, "path", "write"),
    _TF + "lib.io.tf_record:tf_record_iterator": (0, "path", "read"),
    _TF + "training.py_checkpoint_reader:NewCheckpointReader": (0, "filepattern", "prefix"),
    _TF + "summary.writer.event_file_writer:EventFileWriter.__init__": (1, "logdir", "save"),
    _TF + "saved_model.save:save_and_return_nodes": (1, "export_dir", "save"),
    _TF + "saved_model.load:load_partial": (0, "export_dir", "model"),
    _TF + "saved_model.builder_impl:_SavedModelBuilder.__init__": (1, "export_dir", "save"),
    _TF + "data.ops.save_op:_save": (1, "path", "write"),
    _TF + "data.ops.load_op:_load": (0, "path", "folder"),
    _TF + "profiler.profiler_v2:start": (0, "logdir", "save"),
}

# What saves a model, a checkpoint or a log of training, through Python's or TensorFlow's files.
SAVERS: list[str] = [
    _TF + "checkpoint.checkpoint:Checkpoint.save",
    _TF + "checkpoint.checkpoint:Checkpoint._write",
    _TF + "checkpoint.checkpoint_management:CheckpointManager.save",
    _TF + "saved_model.builder_impl:_SavedModelBuilder.save",
    *HOOKS["saver save"],
    *HOOKS["keras save"],
    "keras.src.models.model:Model.export",
    "keras.src.callbacks.csv_logger:CSVLogger.on_train_begin",
    "keras.src.callbacks.csv_logger:CSVLogger.on_epoch_end",
    "keras.src.callbacks.model_checkpoint:ModelCheckpoint._save_model",
    "keras.src.callbacks.backup_and_restore:BackupAndRestore._save_model",
    "tf_keras.src.engine.training:Model.export",
    "tf_keras.src.callbacks:CSVLogger.on_train_begin",
    "tf_keras.src.callbacks:CSVLogger.on_epoch_end",
    "tf_keras.src.callbacks:ModelCheckpoint._save_model",
]

# Ops with no CPU kernel for channels-first data: their image arguments, by name.
_NN = _TF + "ops.gen_nn_ops:"
IMAGE_OPS: dict[str, str] = {
    _NN + "conv2d": "input",
    _NN + "conv3d": "input",
    _NN + "conv2d_backprop_input": "out_backprop",
    _NN + "depthwise_conv2d_native": "input",
    _NN + "max_pool": "input",
    _NN + "max_pool3d": "input",
    _NN + "avg_pool": "value",
    _NN + "avg_pool3d": "input",
    _NN + "fused_batch_norm_v3": "x",
}

_KERAS_NN = "keras.src.backend.tensorflow.ops.nn:"
_CROSSENTROPIES = [f"{kind}_crossentropy" for kind in ("binary", "categorical")]
_CROSSENTROPIES += ["sparse_categorical_crossentropy"]

# An op is tagged by the library functions that were running when it was made. A bare module
# stands for all its functions.
TAGS: dict[str, list[str]] = {
    "backward": [
        _TF + "eager.imperative_grad:imperative_grad",
        _TF + "ops.gradients_util:_GradientsHelper",
    ],
    "update": [
        _TF + "training.optimizer:_DenseResourceVariableProcessor.update_op",
        "keras.src.backend.tensorflow.optimizer:TFOptimizer._distributed_tf_update_step",
        "tf_keras.src.optimizers.optimizer:_BaseOptimizer._update_step",
        "tf_keras.src.optimizers.legacy.optimizer_v2:"
        "OptimizerV2._distributed_apply.<locals>.apply_grad_to_update_var",
    ],
    "optimizer": [
        _TF + "training.optimizer",
        _TF + "training.slot_creator",
        _TF + "training.experimental.loss_scale",
        "keras.src.optimizers.base_optimizer",
        "keras.src.optimizers.loss_scale_optimizer",
        "tf_keras.src.optimizers.optimizer",
        "tf_keras.src.optimizers.legacy.optimizer_v2",
        "tf_keras.src.mixed_precision.loss_scale_optimizer",
    ],
    "metric": [
        _TF + "ops.metrics_impl",
        "keras.src.metrics.metric",
        "keras.src.metrics.reduction_metrics",
        "keras.src.trainers.compile_utils:CompileMetrics.update_state",
        "tf_keras.src.metrics.base_metric",
        "tf_keras.src.utils.metrics_utils",
    ],
    "clip": [
        _TF + "ops.clip_ops",
        "keras.src.optimizers.base_optimizer:BaseOptimizer._clip_gradients",
    ],
    "loss": ["keras.src.losses.loss:Loss.__call__", "tf_keras.src.losses:Loss.__call__"],
    "on batch": [
        f"keras.src.backend.tensorflow.trainer:Trainer.{mode}_on_batch"
        for mode in ("train", "test")
    ],
    "batch norm": [
        "keras.src.layers.normalization.batch_normalization",
        "tf_keras.src.layers.normalization.batch_normalization",
    ],
    "moments": [_TF + "ops.nn_impl:moments"],
    "normalise": [_TF + "ops.nn_impl:batch_normalization"],
    "dropout": [_TF + "ops.nn_ops:_dropout"],
    "crossentropy": [
        _TF + "ops.losses.losses_impl:log_loss",
        *(_KERAS_NN + name for name in _CROSSENTROPIES),
        *("tf_keras.src.backend:" + name for name in _CROSSENTROPIES),
    ],
    "binary": [_KERAS_NN + "binary_crossentropy", "tf_keras.src.backend:binary_crossentropy"],
    "sigmoid loss": [
        _TF + "ops.nn_impl:sigmoid_cross_entropy_with_logits",
        _TF + "ops.nn_impl:weighted_cross_entropy_with_logits_v2",
    ],
    "build": [
        "keras.src.layers.layer:Layer._maybe_build",
        "tf_keras.src.engine.base_layer:Layer._maybe_build",
        _TF + "ops.resource_variable_ops:ResourceVariable._init_from_args",
    ],
    "manager": [_TF + "checkpoint.checkpoint_management:CheckpointManager.__init__"],
    "pipeline": [_TF + "data.ops.structured_function"],
}
AUTOGRAPH = _TF + "autograph"


# The beginning of a name, and what it was in earlier releases.
OLDER = {
    # Before Keras 3.16.
    "keras.src.backend.tensorflow.ops.": "keras.src.backend.tensorflow.",
    "keras.src.trainers.trainer:BaseTrainer.": "keras.src.trainers.trainer:Trainer.",
    "keras.src.backend.tensorflow.trainer:Trainer.": (
        "keras.src.backend.tensorflow.trainer:TensorFlowTrainer."
    ),
    # In TensorFlow 2.15.
    _TF + "ops.resource_variables_toggle:": _TF + "ops.variable_scope:",
}


def applicable(names: Iterable[str]) -> list[str]:
    """The names to use in this environment. Keras 2.15 has tf_keras's layout, not Keras 3's."""
    if not versions.keras_is_version_2():
        return list(names)
    kept = [name for name in names if not name.startswith("keras.")]
    return kept + [name.removeprefix("tf_") for name in kept if name.startswith("tf_keras.")]


def spellings(name: str) -> list[str]:
    """The name as it is now, and as it was in earlier releases."""
    return [name, *(name.replace(new, old) for new, old in OLDER.items() if name.startswith(new))]


def package_of(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def resolve(name: str) -> tuple[Any, str]:
    """The object that holds a name's attribute, and that attribute's own name."""
    errors = []
    for spelling in spellings(name):
        module, _, path = spelling.partition(".<locals>")[0].partition(":")
        *owners, attribute = (path or "__name__").split(".")
        try:
            owner = functools.reduce(getattr, owners, importlib.import_module(module))
            getattr(owner, attribute)
        except (ImportError, AttributeError) as error:
            errors.append(error)
        else:
            return owner, attribute
    raise errors[0]


def tags_by_function() -> dict[tuple[str, str], list[str]]:
    """The tags of each module and bare function name. The name "" stands for all of a module."""
    found: dict[tuple[str, str], list[str]] = {}
    for tag, names in TAGS.items():
        for spelling in (spelling for name in applicable(names) for spelling in spellings(name)):
            module, _, path = spelling.partition(":")
            found.setdefault((module, path.rpartition(".")[2]), []).append(tag)
    return found
