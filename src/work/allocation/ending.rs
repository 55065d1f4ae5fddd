//! Closes an allocation that Slurm has let go of, by what its hold's directory tells.

use std::time::Instant;

use super::Allocation;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::assign;
use crate::base::timing;
use crate::model::slurm::container;
use crate::model::slurm::job::End;
use crate::script::FORGET_SECRETS;
use crate::site::Site;
use crate::store::AllocationRecord;

/// Why an allocation has no nodes any more.
pub enum Cause {
    Slurm(End),
    /// Towline cancelled it, for this reason.
    GivenUp(String),
    NoContainer,
    NeverSubmitted,
    Forgotten,
}

impl Cause {
    fn describe(self) -> String {
        match self {
            Self::Slurm(end) => end.to_string(),
            Self::GivenUp(why) => why,
            Self::NoContainer => "its container did not start".into(),
            Self::NeverSubmitted => "its submission did not reach Slurm".into(),
            Self::Forgotten => "it ended, and Slurm no longer knows why".into(),
        }
    }
}

/// Also removes any secret that a killed script left behind. It first prints the values of `secrets`.
fn script(record: &AllocationRecord, secrets: &[String]) -> String {
    let words: String = secrets.iter().map(|name| format!(" \"${{{name}?}}\"")).collect();
    let show = match words.is_empty() {
        true => String::new(),
        false => {
            format!("section secrets; (. jobs/*/secrets && printf '%s\\0'{words}) 2>/dev/null\n")
        }
    };
    format!(
        "{}if cd \"$hold\"; then\n{show}{FORGET_SECRETS}\n\
         section released; cat released 2>/dev/null; section log; tail -c 3000 slurm.log 2>/dev/null\n\
         section began; compgen -G 'jobs/*/ranks'\n\
         section events; stat --cached=never events &>/dev/null; cat events && section whole && exit\nfi\n\
         ! is_absent \"$hold/events\" || section absent",
        assign("hold", record.hold_dir().dir())
    )
}

/// While the journal cannot be read and might tell how a job ended, this fails and changes nothing.
/// `vanished_at` keeps when the journal was first found missing.
pub async fn end(
    allocation: &Allocation,
    site: &Site,
    cause: Cause,
    vanished_at: &mut Option<Instant>,
    caller: &Caller,
) -> Result<()> {
    let record = allocation.record();
    let wanted =
        if allocation.state().secrets.is_some() { &record.recipe.secrets[..] } else { &[] };
    let output = site.run(caller, &script(&record, wanted)).await?;
    let values = output.text("secrets");
    let found = wanted.iter().cloned().zip(values.split_terminator('\0').map(String::from));
    allocation.set(|state| state.secrets.iter_mut().for_each(|known| known.extend(found.clone())));
    let never_written = output.has("absent") && record.slurm_id.is_none();
    let is_known = output.has("whole") || never_written;
    let all_is_told = !record.nodes.is_empty()
        && allocation.state().jobs.values().all(|job| job.state.is_final());
    if !is_known && !all_is_told && !record.is_leaving() {
        let is_purged = output.has("absent")
            && vanished_at.get_or_insert_with(Instant::now).elapsed() > timing::VANISHED;
        if !is_purged {
            let error = site.unreadable(record.hold_dir().dir()).quoting(&output.stderr);
            return Err(error.details([
                "Slurm has let go of its nodes, and how its jobs ended is not known yet",
            ]));
        }
    }
    let log = output.text("log");
    let cause = match End::in_log(&log).filter(|end| *end != End::Cancelled) {
        Some(end) => Cause::Slurm(end),
        None if container::did_not_start(&log) => Cause::NoContainer,
        None => cause,
    };
    let was_cancelled = matches!(cause, Cause::Slurm(End::Cancelled));
    let why = cause.describe();
    crate::base::locked(&allocation.listeners).clear();
    tracing::info!(allocation = record.name, "ended: {why}");
    allocation.update(|state| {
        // Another computer may have released it.
        state.record.released |= output.text("released").trim() == "down";
        (state.interrupted_by, state.record.was_cancelled) = (End::in_log(&log), was_cancelled);
        let mut touched = state.apply_journal(&output.text("events"));
        state.record.never_ran =
            is_known && state.record.nodes.is_empty() && output.text("began").is_empty();
        // What the script printed explains a failed start; after a good one it is only noise.
        let details = match state.record.nodes.is_empty() {
            true if container::did_not_start(&log) => container::explain(&log),
            true => log.lines().map(String::from).collect(),
            false => Vec::new(),
        };
        touched.extend(state.end(why, details, timing::now()));
        touched
    })
}
