"""Where trusted libraries keep the settings and the contexts that change what their functions compute."""

SETTINGS: dict[str, tuple[str, ...]] = {
    "flax.configurations": ("config",),
    "flax.core.spmd": ("_axis_rules",),
    "flax.linen.module": ("_global_interceptor_stack",),
    "keras.src.backend.config": ("_FLOATX", "_EPSILON", "_IMAGE_DATA_FORMAT"),
    "numpyro.primitives": ("_PYRO_STACK",),
}
"""By module, the globals that are guarded once any function of that module has run."""
