backend: stored
namespace: stored_backend
host: true
supported: [lax::neg, nn::relu]
autograd: [_softmax]
full_codegen: [silu]
ir_gen: [gelu]
non_native:
  - func: twice(Tensor x) -> Tensor
