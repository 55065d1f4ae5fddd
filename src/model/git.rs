//! A workdir's commit, which is stored as `git describe --dirty` would mark it.

const DIRTY: &str = "-dirty";

pub fn describe(hash: &str, is_dirty: bool) -> String {
    format!("{hash}{}", if is_dirty { DIRTY } else { "" })
}

/// The hash, and whether the files differed from it.
pub fn split(described: Option<&str>) -> (Option<String>, bool) {
    let hash = described.map(|text| text.trim_end_matches(DIRTY).into());
    (hash, described.is_some_and(|text| text.ends_with(DIRTY)))
}

/// As tables show it.
pub fn short(hash: Option<&str>, is_dirty: bool) -> Option<String> {
    Some(describe(hash?.get(..10)?, is_dirty))
}
