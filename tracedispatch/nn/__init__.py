"""The operators' homes. Importing this defines them, and registers their patterns and kernels.

A home is a folder or one file, and is found by being here. In a folder, a module whose name ends in
`formulas` loads when a gradient table is first used, and one called `pallas` when its kernel needs it.
"""

import importlib
import pkgutil

from tracedispatch.autodiff.table import load_on_first_use

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if _module.name.endswith("formulas"):
        load_on_first_use(_module.name)
    elif not _module.name.endswith(".pallas"):
        importlib.import_module(_module.name)
