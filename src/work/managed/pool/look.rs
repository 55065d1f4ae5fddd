//! One look at a pool on a site. It asks nothing of Slurm.

use std::collections::{BTreeMap, HashMap};

use super::Pool;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::{self, quote};
use crate::script::protocol::pool::{Seat, SizeFile, journal};
use crate::script::protocol::state_file::{RunKey, StateFile};
use crate::site::Site;
use crate::store::LaunchRecord;

/// The most of the journals that one look reads.
const BUDGET: usize = 2 << 20;

/// By the name of each journal of a launch, how much of it has been taken in.
pub type Offsets = BTreeMap<String, usize>;

/// A line of a journal, and the worker whose lane wrote it.
pub struct Line {
    pub key: RunKey,
    pub state: StateFile,
    pub seat: Option<Seat>,
}

pub struct Look {
    /// The workers that have joined and have not been struck off.
    pub roster: Vec<Seat>,
    pub has_queue: bool,
    /// The queue is empty, and one of those workers has not reached shared storage for a minute.
    pub has_silent: bool,
    /// Some computer has taken the pool down.
    pub is_down: bool,
    pub shared_write: Option<String>,
    /// By the id of each version. `None` if it has no such file.
    pub sizes: HashMap<u32, Option<SizeFile>>,
    /// By the id of each launch: its new lines, and the offsets after them.
    pub news: Vec<(u32, Vec<Line>, Offsets)>,
    /// Whether every journal was read to its end.
    pub is_complete: bool,
}

/// The whole lines among `bytes`, which follow the journal's offset. That is moved past them.
pub fn take_journal(name: &str, bytes: &[u8], offsets: &mut Offsets) -> Vec<Line> {
    let whole = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
    *offsets.entry(name.into()).or_default() += whole;
    let (text, seat) = (String::from_utf8_lossy(&bytes[..whole]), Seat::parse(name));
    journal(&text).map(|(key, state)| Line { key, state, seat: seat.clone() }).collect()
}

/// Runs the shell text `first`, and then looks.
pub async fn look(
    site: &Site,
    pool: &Pool,
    versions: &[&LaunchRecord],
    launches: Vec<(&LaunchRecord, Offsets)>,
    first: &str,
    caller: &Caller,
) -> Result<Look> {
    let dir = pool.dir(&site.name);
    let of =
        |launch: &LaunchRecord, name| format!("{}/{name}", launch.dir(launch.target(&site.name)));
    let mut script = format!(
        "{}{first}budget={BUDGET}\nshow_pool {} || exit\n",
        include_str!("look.sh"),
        quote(&dir)
    );
    for version in versions {
        script += &format!("show_size {} {} || exit\n", version.id, quote(&of(version, "size")));
    }
    for (launch, offsets) in &launches {
        let offsets =
            shell::join(offsets.iter().flat_map(|(name, at)| [name.clone(), at.to_string()]));
        script += &format!(
            "show_journals {} {} {offsets} || exit\n",
            launch.id,
            quote(&of(launch, "journals"))
        );
    }
    // A subshell keeps its options and its directory from the calls after it.
    let output = site.run(caller, &format!("(\n{script})")).await?.or(|| site.unreadable(&dir))?;
    let news = launches.into_iter().map(|(launch, mut offsets)| {
        let (prefix, mut lines) = (format!("journal-{}-", launch.id), Vec::new());
        for (name, bytes) in output.sections() {
            let Some(name) = name.strip_prefix(&prefix) else { continue };
            lines.extend(take_journal(name, bytes, &mut offsets));
        }
        (launch.id, lines, offsets)
    });
    let size = |version: &&LaunchRecord| {
        (version.id, SizeFile::parse(&output.text(&format!("size-{}", version.id))))
    };
    Ok(Look {
        roster: output.text("workers").lines().filter_map(Seat::parse).collect(),
        has_queue: output.has("queued"),
        has_silent: output.has("silent"),
        is_down: output.has("down"),
        shared_write: output.text("wrote").lines().next().map(String::from),
        sizes: versions.iter().map(size).collect(),
        news: news.collect(),
        is_complete: !output.has("more"),
    })
}
