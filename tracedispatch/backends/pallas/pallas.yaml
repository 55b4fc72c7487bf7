# After a change, run `make backends`.
backend: pallas
namespace: pallas_backend
autograd:
  - attention
  - layer_norm
  - rms_norm
  - softmax
