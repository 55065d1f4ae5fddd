//! What jobs wrote down as their results: each one's file is read into values, and those of many make a table.

mod parse;
mod table;
mod value;

pub use parse::{MAX_KEYS, Values, parse};
pub use table::{Row, Table, sort};
pub use value::Value;
