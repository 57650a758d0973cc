// libcudnn. TensorFlow checks a few of the sizes that it reports.
#include <cudnn.h>

#include "stand_in.h"

enum { SCRATCH_BYTES = 256 };
#define OK CUDNN_STATUS_SUCCESS

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
  return *value = part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : 0, OK;
}

DESCRIBES_AN_ERROR(cudnnGetErrorString)
MAKES_A_HANDLE(cudnnCreate)
MAKES_A_HANDLE(cudnnCreateActivationDescriptor)
MAKES_A_HANDLE(cudnnCreateConvolutionDescriptor)
MAKES_A_HANDLE(cudnnCreateDropoutDescriptor)
MAKES_A_HANDLE(cudnnCreateFilterDescriptor)
MAKES_A_HANDLE(cudnnCreatePoolingDescriptor)
MAKES_A_HANDLE(cudnnCreateRNNDataDescriptor)
MAKES_A_HANDLE(cudnnCreateRNNDescriptor)
MAKES_A_HANDLE(cudnnCreateTensorDescriptor)
LAUNCHES(cudnnPoolingForward)
LAUNCHES(cudnnPoolingBackward)

// Convolutions. Each has one engine, with nothing to tune and nothing to note.

LAUNCHES(cudnnBackendExecute)

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
  return *made = new_handle(), OK;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *found, void *values) {
  int is_list = type == CUDNN_TYPE_BACKEND_DESCRIPTOR || type == CUDNN_TYPE_NUMERICAL_NOTE ||
                type == CUDNN_TYPE_BEHAVIOR_NOTE;
  int is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                  name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
  if (found) *found = is_engine || !is_list;
  if (values && wanted && type == CUDNN_TYPE_INT64)
    *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return OK;
}

// Batch norm

LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

typedef const cudnnTensorDescriptor_t Tensor;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, Tensor x, Tensor z,
    Tensor y, Tensor statistics, const cudnnActivationDescriptor_t activation, size_t *bytes) {
  return *bytes = 0, OK;
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused, Tensor x, Tensor y,
    Tensor dy, Tensor dz, Tensor dx, Tensor statistics,
    const cudnnActivationDescriptor_t activation, size_t *bytes) {
  return *bytes = 0, OK;
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t fused,
    const cudnnActivationDescriptor_t activation, Tensor x, size_t *bytes) {
  return *bytes = 0, OK;
}

// RNNs. A descriptor holds the size of its weights, for one layer in one direction.

#define LAUNCHES_AN_RNN(name)               \
  int stand_in_##name(void) __asm__(#name); \
  int stand_in_##name(void) { return COUNT(launches, 1), COUNT(rnn_launches, 1), OK; }

LAUNCHES_AN_RNN(cudnnRNNForward)
LAUNCHES_AN_RNN(cudnnRNNBackwardData_v8)
LAUNCHES_AN_RNN(cudnnRNNBackwardWeights_v8)

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t bias,
                                       cudnnDirectionMode_t direction, cudnnRNNInputMode_t input,
                                       cudnnDataType_t type, cudnnDataType_t math_type,
                                       cudnnMathType_t math, int32_t inputs, int32_t units,
                                       int32_t projection, int32_t layers,
                                       cudnnDropoutDescriptor_t dropout, uint32_t flags) {
  size_t gates = cell == CUDNN_LSTM ? 4 : 3, biases = 2;
  size_t item_bytes = type == CUDNN_DATA_DOUBLE ? 8 : type == CUDNN_DATA_FLOAT ? 4 : 2;
  return *(size_t *)rnn = gates * units * (inputs + units + biases) * item_bytes, OK;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *bytes) {
  return *bytes = *(size_t *)rnn, OK;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t bytes, const void *weights, int32_t gate,
                                      cudnnTensorDescriptor_t matrix, void **matrix_at,
                                      cudnnTensorDescriptor_t bias, void **bias_at) {
  if (matrix_at) *matrix_at = NULL;
  if (bias_at) *bias_at = NULL;
  return OK;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(Tensor tensor, int wanted, cudnnDataType_t *type,
                                         int *rank, int sizes[], int strides[]) {
  *type = CUDNN_DATA_FLOAT, *rank = 3;
  return sizes[0] = sizes[1] = sizes[2] = 1, OK;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t *workspace_bytes, size_t *reserve_bytes) {
  if (workspace_bytes) *workspace_bytes = SCRATCH_BYTES;
  if (reserve_bytes) *reserve_bytes = SCRATCH_BYTES;
  return OK;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *bytes) {
  return *bytes = SCRATCH_BYTES, OK;
}
