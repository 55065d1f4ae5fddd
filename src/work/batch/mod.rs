//! The life of one Slurm job, under allocations and managed jobs alike.
//!
//! Its owner stores a `Job`'s id and wish, and calls these in turn. `submit` has the intent stored, and
//! then runs sbatch once. A `Listing` tells where each job stands: `job::step` decides which question
//! comes next, until the state is known or the cluster has no more to say. `tend` then does what the
//! wishes call for. Only a job that `may_start_anew` is ever submitted again, here or on another site.
//!
//! Nothing here reads a clock or the database, so `simulation` can run it against any fault.

mod job;
mod listing;
pub mod race;
#[cfg(test)]
pub mod simulation;

use std::collections::BTreeMap;

pub use job::{Cause, Job, State, Wish};
pub use listing::Listing;

use crate::base::error::{Error, Result};
use crate::site::cluster::{Answer, Cluster, Control, Order, Refusal};

pub enum Submitted {
    /// Slurm has it, though sbatch may have complained.
    Yes(Option<Refusal>),
    /// The jobs are `Intended` again.
    No(Refusal),
    /// The jobs are `InDoubt`, until a `Listing` has found them or ruled them out.
    Perhaps(Error),
}

/// `jobs` are the members of the order's submission. `store_intent` must keep them as in doubt.
pub async fn submit(
    cluster: &impl Cluster,
    order: &Order<'_>,
    jobs: &mut [Job],
    store_intent: impl FnOnce(&[Job]) -> Result<()>,
) -> Result<Submitted> {
    let set = |jobs: &mut [Job], id: Option<String>, state: State| {
        jobs.iter_mut().for_each(|job| (job.id, job.state) = (id.clone(), state.clone()));
    };
    set(jobs, None, State::InDoubt);
    store_intent(jobs)?;
    Ok(match cluster.submit(order).await {
        Answer::Accepted(id) => {
            set(jobs, Some(id), State::Unheard);
            Submitted::Yes(None)
        }
        Answer::Refused(refusal) => {
            set(jobs, None, State::Intended);
            Submitted::No(refusal)
        }
        Answer::Complaint(refusal) => match look_again(cluster, jobs).await {
            Err(error) => Submitted::Perhaps(error),
            Ok(()) if jobs.iter().all(Job::may_start_anew) => Submitted::No(refusal),
            Ok(()) => Submitted::Yes(Some(refusal)),
        },
        Answer::Lost(error) => Submitted::Perhaps(error),
    })
}

async fn look_again(cluster: &impl Cluster, jobs: &mut [Job]) -> Result<()> {
    let mut listing =
        Listing::of(cluster, &jobs.iter().map(|job| job.submission.tag.clone()).collect()).await?;
    for job in jobs {
        listing.locate(cluster, job).await?;
    }
    Ok(())
}

/// Does what each job calls for, with one call for each kind.
pub async fn tend(cluster: &impl Cluster, jobs: &mut [Job]) -> Result<()> {
    let mut kinds: BTreeMap<Control, Vec<&mut Job>> = BTreeMap::new();
    for job in jobs {
        if let Some(control) = job.next_control() {
            kinds.entry(control).or_default().push(job);
        }
    }
    for (control, jobs) in kinds {
        cluster.control(control, &slurm_ids(&jobs)).await?;
        jobs.into_iter().for_each(|job| job.was_controlled(control));
    }
    Ok(())
}

/// Takes jobs whose wish is `Withdraw` out of the queue, unless they have begun. One whose wish is not
/// `Run` afterwards, and that has not ended, needs another call.
pub async fn withdraw(cluster: &impl Cluster, jobs: &mut [Job]) -> Result<()> {
    look_again(cluster, jobs).await?;
    // First the hold, and then the cancellation.
    for _ in 0..2 {
        if jobs.iter().any(|job| job.wish != Wish::Run && job.next_control().is_some()) {
            tend(cluster, jobs).await?;
            look_again(cluster, jobs).await?;
        }
    }
    Ok(())
}

/// Slurm's ids of these jobs, with the members of an array in one word.
fn slurm_ids(jobs: &[&mut Job]) -> Vec<String> {
    let mut arrays: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for job in jobs {
        if let Some(id) = &job.id {
            arrays.entry(id).or_default().extend(job.index.map(|index| index.to_string()));
        }
    }
    let words = arrays.into_iter().flat_map(|(id, indexes)| match indexes.is_empty() {
        true => vec![id.to_string()],
        false => indexes.chunks(200).map(|some| format!("{id}_[{}]", some.join(","))).collect(),
    });
    words.collect()
}
