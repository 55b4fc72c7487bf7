"""ATen's operators, in the namespace `aten`. Importing this defines them, with PyTorch's own schemas."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
