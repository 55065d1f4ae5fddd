"""Stores and buckets."""

from towline.data.storage import Storage, StorageMode, StoreType

__all__ = ["Storage", "StorageMode", "StoreType"]
