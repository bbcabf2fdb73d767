"""Thrud for transformers models. Importing it makes `attn_implementation="thrud"` work.

`enable` gives a model Thrud's mask and attention functions. Each forward call then goes:

1. A hook (`hooks`) turns the empty layers of the model's cache object into paged ones (`adoption`).
2. The mask function (`step`) records which tokens are padding, in place of building a mask.
3. Each layer's attention function (`attention`) stores the new K and V in that layer's pages and
   attends over them. Where they go is worked out once for all like layers: on the host for a cache
   that grows (`cache`, `layout`), and on the device for a static one (`static`).
"""

import transformers
from packaging.version import Version

if Version(transformers.__version__) < Version("5.17"):
    raise ImportError(f"Thrud needs transformers 5.17 or later, not {transformers.__version__}")

from thrud.integrations.transformers import loading, model
from thrud.integrations.transformers.cache import PagedLayer
from thrud.integrations.transformers.model import disable, enable
from thrud.integrations.transformers.prompt_cache import cache_bytes, load_cache, save_cache

__all__ = ["PagedLayer", "cache_bytes", "disable", "enable", "load_cache", "save_cache"]

model.register()
loading.wrap_methods()
