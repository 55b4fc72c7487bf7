"""Added backends: their registry, the generator of their modules, and the two that come with the package."""
