"""Tables of equal rows, kept in shard files that can each be checked alone."""

from featcache.stores.hdf5_store import Hdf5Store
from featcache.stores.table import Store
from featcache.stores.zarr_store import ZarrStore

STORES: dict[str, Store] = {"zarr": ZarrStore(), "hdf5": Hdf5Store()}
