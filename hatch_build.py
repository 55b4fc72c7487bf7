"""Builds the C++ kernels into the wheel. Without a compiler the package installs as pure Python."""

import importlib.util
import os
import platform
import runpy
import shutil
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        native = runpy.run_path(os.path.join(self.root, "tracedispatch", "native", "build.py"))
        self._work = tempfile.TemporaryDirectory()
        folder = native["LIBRARIES"] if version == "editable" else Path(self._work.name)
        headers = Path(importlib.util.find_spec("jaxlib").origin).with_name("include")
        if folder != native["LIBRARIES"] and (built := os.environ.get("TRACEDISPATCH_BUILT")):
            # A library's name has the digest of its sources, so only one of these very sources is taken.
            for name in native["file_names"]().values():
                if Path(built, name).exists():
                    shutil.copy(Path(built, name), folder)
        try:
            native["build"](folder, str(headers))
        except native["BuildError"] as error:
            if os.environ.get("TRACEDISPATCH_REQUIRE_NATIVE"):
                raise
            self.app.display_warning(f"The native kernels are left out, because {error}")
            return
        if version != "editable":
            for library in folder.iterdir():
                build_data["force_include"][str(library)] = f"tracedispatch/native/lib/{library.name}"
            # The libraries use nothing of Python's, so one wheel serves all its versions.
            machine = sysconfig.get_platform()
            if machine.startswith("macosx"):  # Python may be built for two processors, and these are for one
                release = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or platform.mac_ver()[0]
                machine = f"macosx-{release.partition('.')[0]}.0-{platform.machine()}"
            machine = machine.replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{machine}")

    def finalize(self, version, build_data, artifact_path):
        self._work.cleanup()
