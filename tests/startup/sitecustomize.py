"""Run by every Python that the tests start. There are hundreds, and they mostly import."""

import gc
import sys


class HidePandasFromServe:
    """Serve imports pandas if it can. It is here for Ray Data's example; users need not have it."""

    def find_spec(self, name, path, target=None):
        importer = sys.modules.get("ray.serve._private.utils")
        if name == "pandas" and importer and not hasattr(importer, "pd"):
            raise ModuleNotFoundError(name=name)


sys.meta_path.insert(0, HidePandasFromServe())
# Imports make many objects and little garbage.
gc.set_threshold(50_000)
