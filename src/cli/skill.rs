use super::terminal::print_raw;
use crate::base::error::Result;

pub fn run() -> Result<u8> {
    print_raw(include_str!("../../SKILL.md"));
    Ok(0)
}
