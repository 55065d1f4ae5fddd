# shellcheck shell=bash
# Named stores and volumes. The rendered `list_storage` sets `directories` to those that must exist, and adds a
# container's mounts. Hook: `on_buckets`, which buckets.sh sets.

on_storage=prepare_storage

prepare_storage() {
  local directories=()
  export TOW_VOLUMES=$dir/volumes
  "${on_buckets:-:}"
  list_storage
  ((${#directories[@]} == 0)) || mkdir -p "${directories[@]}"
}
