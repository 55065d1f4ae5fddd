//! The phrases and messages that several commands on managed jobs share.

use std::collections::BTreeSet;

use crate::base::caller::Caller;
use crate::base::error::{Error, Kind};
use crate::base::text;

/// "job 7" or "12 jobs", given the job of each run.
pub fn name_jobs(jobs: impl Iterator<Item = u32>) -> String {
    match Vec::from_iter(jobs.collect::<BTreeSet<_>>())[..] {
        [job] => format!("job {job}"),
        ref jobs => text::count(jobs.len(), "job"),
    }
}

/// "job 7" or "jobs 7, 9-20".
pub fn name_ranges(ranges: &[(u32, u32)]) -> String {
    let each = ranges.iter().map(|(first, last)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    });
    let is_one = matches!(ranges, [(first, last)] if first == last);
    format!("{} {}", if is_one { "job" } else { "jobs" }, text::list(each))
}

pub fn no_such_task(task: &str) -> Error {
    Error::new(format!("there is no task {task}"))
        .kind(Kind::NoSuchJob)
        .hint("`tow jobs queue` lists each job's tasks")
}

/// `silent` are the sites that `freshen` got no news from, with the cause.
pub fn warn_of_stale(silent: Vec<(String, Error)>, caller: &Caller) {
    for (site, error) in silent {
        caller.warn(format!("{site}: showing what was last known: {}", error.summary()));
    }
}
