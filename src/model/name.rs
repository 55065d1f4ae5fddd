//! What an allocation may be called.

use crate::base::error::{Error, Result};

pub const MAX_NAME_LENGTH: usize = 63;

/// Whether this is fit to be a Host of ssh and a part of a path. An id, being a name with a
/// suffix, may be longer than a name.
pub fn is_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && name.len() <= MAX_NAME_LENGTH + 9
}

pub fn check_name(name: String) -> Result<String> {
    if is_name(&name) && name.len() <= MAX_NAME_LENGTH {
        return Ok(name);
    }
    Err(Error::usage(format!("`{name}` cannot be an allocation's name")).hint(format!(
        "start with a letter, end with a letter or digit, and use - _ . between; at most {MAX_NAME_LENGTH} characters"
    )))
}
