//! One entry of a race: a batch job that is queued on several sites at once, and may run on one.
//!
//! Each entry's script waits for a grant before it does anything. The `Judge` chooses one entry, once and for
//! good, and stores that before the grant is sent. So no other can run, whatever is lost afterwards.

use super::{Job, State, Submitted, Wish, look_again, submit, tend};
use crate::base::error::Result;
use crate::model::slurm::job::SlurmState;
use crate::model::slurm::reason;
use crate::site::cluster::{Cluster, Order};

/// The race's stored record, as one of its entries sees it.
pub trait Judge: Sync {
    /// Another entry was chosen, or the race was called off.
    fn has_lost(&self) -> bool;

    fn is_chosen(&self) -> bool;

    /// Chooses this entry, unless it has lost. It returns only once that is stored.
    fn choose(&self) -> Result<()>;

    /// Keeps that sbatch may have run, and the job's id.
    fn store(&self, job: &Job) -> Result<()>;

    /// Hands the chosen job to its lasting owner, and gives the shell text that must run before its grant.
    /// `None` if that owner has gone, and the race is then called off. It is safe to repeat.
    fn award(&self) -> impl Future<Output = Result<Option<String>>> + Send;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    /// With Slurm's reason, if it is queued.
    Going(Option<String>),
    /// It needs nothing more of the race.
    Won,
    /// Slurm has let go of it, and nothing of it has run. With the cause, unless it has only lost.
    Out(Option<String>),
}

/// Takes an entry one step on. `job` is as the judge has stored it, and `Intended` only if sbatch has never run.
pub async fn turn(
    cluster: &impl Cluster,
    mut job: Job,
    order: &Order<'_>,
    judge: &impl Judge,
) -> Result<Progress> {
    let jobs = std::slice::from_mut(&mut job);
    if jobs[0].state == State::Intended {
        if judge.has_lost() {
            return Ok(Progress::Out(None));
        }
        return match submit(cluster, order, jobs, |jobs| judge.store(&jobs[0])).await? {
            Submitted::Yes(_) => judge.store(&jobs[0]).map(|()| Progress::Going(None)),
            Submitted::No(refusal) => Ok(Progress::Out(Some(refusal.error.summary()))),
            Submitted::Perhaps(error) => Err(error),
        };
    }
    if judge.has_lost() {
        cluster.void(order.submission).await?;
        jobs[0].wish = Wish::End;
    }
    look_again(cluster, jobs).await?;
    let job = &mut jobs[0];
    judge.store(job)?;
    if matches!(job.state, State::Listed(SlurmState::Running { .. })) {
        judge.choose()?;
    }
    let end = match &job.state {
        State::Intended => Some("its submission did not reach Slurm".into()),
        State::Ended(super::Cause::Slurm(end)) => Some(end.to_string()),
        State::Ended(_) => Some("it ended, and Slurm no longer knows why".into()),
        _ => None,
    };
    if judge.is_chosen()
        && let Some(first) = judge.award().await?
    {
        let passed = cluster.grant(order.submission, &first).await;
        if end.is_some() || passed? {
            return Ok(Progress::Won);
        }
    } else if end.is_some() {
        return Ok(Progress::Out(end.filter(|_| job.wish != Wish::End)));
    }
    let why = if let State::Listed(listed) = &job.state {
        listed.queued_for().map(String::from)
    } else {
        None
    };
    // It had nodes while no daemon was there, and gave them back.
    if job.wish == Wish::Run && why.as_deref().is_some_and(reason::is_requeued_on_hold) {
        job.wish = Wish::Stay;
    }
    tend(cluster, jobs).await?;
    Ok(Progress::Going(why))
}
