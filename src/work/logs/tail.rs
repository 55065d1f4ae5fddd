//! Where a log's last lines are. A progress bar is one line however often it was redrawn, so the
//! cluster sends such a tail with only the states that a terminal would still show.

/// Defines `without_redraws`.
pub const REDRAWS: &str = include_str!("redraws.sh");
pub const REDRAWS_NOTE: &str =
    "Showing only the last state of each progress bar; --tail 0 shows all.";

pub struct Tail {
    /// To be shown first.
    pub text: Vec<u8>,
    /// Where reading goes on after that.
    pub offset: usize,
    /// Lines before it are left out.
    pub starts_late: bool,
    /// States of a progress bar are left out.
    pub lacks_redraws: bool,
}

impl Tail {
    /// The most to ask of `without_redraws`. A tail that is longer still is read as it was written.
    pub const MOST: usize = 1 << 20;

    /// `offsets` is `FROM TO`, and `text` is what `without_redraws` printed for them.
    pub fn parse(offsets: &str, text: &[u8]) -> Self {
        let mut offsets = offsets.split_whitespace().map(|offset| offset.parse().unwrap_or(0));
        let (from, to) = (offsets.next().unwrap_or(0), offsets.next().unwrap_or(0));
        let is_whole = (1..Self::MOST).contains(&text.len());
        let (text, offset) = if is_whole { (text.into(), to) } else { (Vec::new(), from) };
        let lacks_redraws = is_whole && from + text.len() < to;
        Self { text, offset, starts_late: from > 0, lacks_redraws }
    }
}
