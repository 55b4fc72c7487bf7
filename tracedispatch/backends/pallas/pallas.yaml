# After a change: tracedispatch gen-backend -s tracedispatch/backends/pallas.yaml -o tracedispatch/backends
backend: pallas
namespace: pallas_backend
autograd:
  - attention
  - layer_norm
  - rms_norm
  - softmax
