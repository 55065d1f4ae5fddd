//! The calls to the cluster that `step` asks for. They decide nothing.

use std::time::Instant;

use crate::base::error::{Error, Result};
use crate::model::slurm::job::{End, SlurmJob};
use crate::site::cluster::Cluster;
use crate::work::batch::{self, Job, Listing};
use crate::work::placement::Obstacle;

pub(super) enum Call {
    /// Finds where the job stands, by a poll that began after `since`.
    Locate {
        job: Job,
        /// It is cancelled first.
        voids: bool,
        since: Instant,
        awaits_start: bool,
        /// Set if the hold has run: its jobs that had begun before this call.
        begun: Option<Vec<u32>>,
    },
    /// Asks whether Slurm's reason for waiting is there for good.
    Inquire { job: Job, why: String },
    /// Does in Slurm what the job's wish calls for.
    Tend(Job),
    /// Reads what an ended hold has left, with the values of `secrets`, and then removes all its secrets.
    Close { cause: Cause, secrets: Vec<String> },
}

pub(super) enum Answer {
    /// With `requeued`, a hold that had run is in the queue again.
    Located {
        job: Job,
        listed: Option<SlurmJob>,
        requeued: Option<(Vec<u32>, Box<HoldFiles>)>,
    },
    Inquired {
        job: Job,
        why: String,
        obstacle: Option<Obstacle>,
    },
    Tended {
        job: Job,
        located: batch::State,
    },
    Closed {
        cause: Cause,
        files: HoldFiles,
    },
}

/// Why an allocation has no nodes any more.
pub(super) enum Cause {
    Slurm(End),
    /// Towline cancelled it, for this reason.
    GivenUp(String),
    NoContainer,
    NeverSubmitted,
    Forgotten,
}

impl Cause {
    pub fn describe(self) -> String {
        match self {
            Self::Slurm(end) => end.to_string(),
            Self::GivenUp(why) => why,
            Self::NoContainer => "its container did not start".into(),
            Self::NeverSubmitted => "its submission did not reach Slurm".into(),
            Self::Forgotten => "it ended, and Slurm no longer knows why".into(),
        }
    }
}

/// A hold's directory, as the login node sees it.
#[derive(Default)]
pub(super) struct HoldFiles {
    pub journal: String,
    /// Set unless the whole journal was read.
    pub unreadable: Option<Error>,
    /// The journal is surely not there.
    pub is_absent: bool,
    /// The end of Slurm's log.
    pub log: String,
    /// Some job has started its ranks.
    pub has_begun: bool,
    /// The jobs that it was given, by any computer, and those of them that were cancelled.
    pub written: Vec<u32>,
    pub cancelled: Vec<u32>,
    pub is_released: bool,
    pub secrets: Vec<(String, String)>,
}

/// One hold on its cluster. `remote` has the real one, and the simulation another.
pub(super) trait Hold {
    fn cluster(&self) -> impl Cluster;

    /// The job under its name. `None` does not prove it gone.
    async fn find(&self, since: Instant, awaits_start: bool) -> Result<Option<SlurmJob>>;

    async fn obstacle(&self, id: &str, why: &str) -> Result<Option<Obstacle>>;

    /// With `closing`, reads those secrets too, and then removes all.
    async fn files(&self, closing: Option<&[String]>) -> Result<HoldFiles>;
}

pub(super) async fn perform(call: Call, hold: &impl Hold) -> Result<Answer> {
    let cluster = &hold.cluster();
    Ok(match call {
        Call::Locate { mut job, voids, mut since, awaits_start, begun } => {
            if voids {
                cluster.void(&job.submission).await?;
                since = Instant::now();
            }
            let mut listing = Listing::new(hold.find(since, awaits_start).await?);
            listing.locate(cluster, &mut job).await?;
            let listed = listing.member(&job.submission.tag, None).cloned();
            let is_queued = listed.as_ref().is_some_and(|own| own.state.queued_for().is_some());
            let requeued = match begun.filter(|_| is_queued) {
                Some(begun) => Some((begun, Box::new(hold.files(None).await?))),
                None => None,
            };
            Answer::Located { job, listed, requeued }
        }
        Call::Inquire { job, why } => {
            let obstacle = hold.obstacle(job.id.as_deref().unwrap_or_default(), &why).await?;
            Answer::Inquired { job, why, obstacle }
        }
        Call::Tend(mut job) => {
            let located = job.state.clone();
            match job.is_leaving() {
                true => batch::withdraw(cluster, std::slice::from_mut(&mut job)).await?,
                false => batch::tend(cluster, std::slice::from_mut(&mut job)).await?,
            }
            Answer::Tended { job, located }
        }
        Call::Close { cause, secrets } => {
            Answer::Closed { cause, files: hold.files(Some(&secrets)).await? }
        }
    })
}
