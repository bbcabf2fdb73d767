"""Thrud for transformers models.

`enable` gives a model Thrud's mask and attention functions. Each forward call then goes:

1. The mask function (`step`) records which tokens are padding, in place of building a mask.
2. A hook turns the empty layers of the model's cache object into paged ones (`cache`).
3. Each layer's attention function (`attention`) stores the new K and V in that layer's pages and
   attends over them. Where they go (`layout`) is worked out once, for all like layers.
"""

from thrud.integrations.transformers.cache import PagedLayer
from thrud.integrations.transformers.model import enable

__all__ = ["PagedLayer", "enable"]
