//! What is stored of managed jobs, as JSON. A launch seldom changes; each of its runs does.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{InPool, PoolLink};
use crate::model::plan::Placement;
use crate::model::state::{ManagedState, Reason};
use crate::model::task::{Destination, Recovery};
use crate::script::notify::Notified;
use crate::script::{Blueprint, Stage, Stored};

/// One `jobs launch`: a job, or a sweep of them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LaunchRecord {
    /// Its first job's id here.
    pub id: u32,
    /// The same on the computer that launched it, by which its directories are named.
    pub first: u32,
    pub token: String,
    pub name: String,
    pub jobs: u32,
    pub in_series: bool,
    pub stages: Vec<StageRecord>,
    /// Every site that could take it, best first.
    pub targets: Vec<TargetRecord>,
    pub secrets: Vec<String>,
    /// Once `clean` has come to it: each site that got its files, and whether they are gone.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", default)]
    pub cleaned: BTreeMap<String, bool>,
    /// The ranges of ids here of the jobs that must succeed first.
    #[serde(skip_serializing_if = "Vec::is_empty", default)]
    pub depends_on: Vec<(u32, u32)>,
    #[serde(skip_serializing_if = "Option::is_none", default)]
    pub pool: Option<PoolLink>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StageRecord {
    pub recovery: Recovery,
    /// Each rank's coordinates, if it has several on a node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub points: Vec<String>,
    /// The seconds after which it is cancelled, unless it has started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_within: Option<u32>,
    /// Those that the task wants forwarded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TargetRecord {
    pub site: String,
    pub sites_file: PathBuf,
    /// Towline's directory there.
    pub root: String,
    pub longest_array: u32,
    /// This site's share of `--max-parallel`.
    pub at_once: Option<u32>,
    /// Seconds in the queue after which a job goes elsewhere.
    pub patience: Option<i64>,
    pub stages: Vec<PlacedStage>,
    /// Stages to which `jobs retry` gave other files or resources, by a random name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub revisions: BTreeMap<String, PlacedStage>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlacedStage {
    pub placement: Placement,
    pub blueprint: Blueprint,
    pub snapshot: String,
    #[serde(rename = "text")]
    pub task: Stored<Stage>,
    /// Where its files came from on this computer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<LocalSource>,
}

/// A workdir or a file mount, as it was when it was sent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LocalSource {
    pub destination: Destination,
    pub root: PathBuf,
    pub fingerprint: String,
}

impl PlacedStage {
    /// Its own snapshot, and the one that is laid over it.
    pub fn snapshots(&self) -> impl Iterator<Item = &String> {
        let overlay = if let Stored::Values(stage) = &self.task { &stage.overlay } else { &None };
        [&self.snapshot].into_iter().chain(overlay)
    }

    /// All that it asks of sbatch, as the arguments of a trial.
    pub fn trial(&self) -> Vec<String> {
        match self.task.script() {
            Some(script) => script.trial(&self.blueprint),
            None => self.blueprint.arguments("tow-trial"),
        }
    }
}

impl LaunchRecord {
    pub fn dir(&self, target: &TargetRecord) -> String {
        format!("{}/jobs/{}", target.root, self.dir_name())
    }

    pub fn notified(&self) -> Notified<'_> {
        Notified {
            name: &self.name,
            first: self.id,
            jobs: self.jobs,
            tasks: self.stages.len() as u32,
        }
    }

    pub fn dir_name(&self) -> String {
        format!("{}-{}", self.first, self.token)
    }

    pub fn target(&self, site: &str) -> &TargetRecord {
        self.targets.iter().find(|target| target.site == site).unwrap_or(&self.targets[0])
    }
}

/// A site by its entry. Two sites files may give one name to different clusters.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteKey {
    pub name: String,
    pub file: PathBuf,
}

impl TargetRecord {
    pub fn key(&self) -> SiteKey {
        SiteKey { name: self.site.clone(), file: self.sites_file.clone() }
    }

    /// The run's revision, unless only another computer knows it.
    fn revision(&self, run: &RunRecord) -> Option<(&String, &PlacedStage)> {
        self.revisions.get_key_value(run.revision.as_ref()?)
    }

    /// What the run is submitted with.
    pub fn stage(&self, run: &RunRecord) -> &PlacedStage {
        self.revision(run).map_or(&self.stages[run.task as usize], |(_, stage)| stage)
    }

    pub fn stage_mut(&mut self, run: &RunRecord) -> &mut PlacedStage {
        let revised = run.revision.as_ref().and_then(|name| self.revisions.get_mut(name));
        revised.unwrap_or(&mut self.stages[run.task as usize])
    }

    /// The name of the run's batch script in the launch's directory.
    pub fn script_name(&self, run: &RunRecord) -> String {
        self.revision(run).map_or(script_name(run.task), |(name, _)| script_name(name))
    }

    /// Each stage and revision, with the name of its batch script.
    pub fn scripts(&self) -> impl Iterator<Item = (String, &PlacedStage)> {
        let own = self.stages.iter().enumerate().map(|(task, stage)| (script_name(task), stage));
        own.chain(self.revisions.iter().map(|(name, stage)| (script_name(name), stage)))
    }

    pub fn snapshots(&self) -> BTreeSet<&String> {
        self.scripts().flat_map(|(_, stage)| stage.snapshots()).collect()
    }
}

fn script_name(stage: impl std::fmt::Display) -> String {
    format!("batch-{stage}.sh")
}

/// One task of one job.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunRecord {
    pub job: u32,
    pub task: u32,
    pub launch: u32,
    /// How many jobs its launch has, and how many tasks each.
    pub jobs: u32,
    pub tasks: u32,
    pub name: String,
    pub task_name: Option<String>,
    /// What sets it apart in its sweep. Secret values are masked.
    pub label: String,
    pub parameters: Vec<(String, String)>,
    /// It ends with its group's primary tasks, and does not count for the job's state.
    pub auxiliary: bool,
    pub git_commit: Option<String>,
    /// Empty while it races.
    pub site: String,
    #[serde(default)]
    pub sites_file: PathBuf,
    pub partition: String,
    /// The nodes that it has or last had, in Slurm's short form.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node_list: String,
    pub resources: String,
    /// The directory of the whole launch on that site.
    pub launch_dir: String,
    /// This run's own directory, below `launch_dir`.
    pub dir: String,
    /// Where its scripts start. A pipeline's tasks share one.
    pub workdir: String,
    /// The sites that it has left.
    pub tried: Vec<String>,
    /// How many of those it left before its last retry. It may go back to them.
    #[serde(default)]
    pub tried_earlier: usize,
    /// Another computer submitted this attempt. Only that one may move it, or two could each submit it anew.
    #[serde(default)]
    pub is_foreign: bool,
    /// Counts `jobs retry`.
    pub attempt: u32,
    /// Its key in its target's `revisions`. Only that site has them, so it moves no more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// `None` while the daemon holds it back.
    pub slot: Option<Slot>,
    /// It was found on a cluster, and the computer that launched it had not submitted it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found_unsubmitted: bool,
    /// It is being taken out of its site's queue.
    pub leaving: bool,
    /// The user asked for a start time, which is not a requeue's hold.
    pub begins_later: bool,
    /// How often it was let go after a node had failed to start it.
    pub releases: u32,
    /// It is a plain sbatch script, with no workers and a log of its own for each attempt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_script: bool,
    /// Its launch depends on other jobs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_prerequisites: bool,
    /// The tags that those had when Slurm was told to wait for them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaited: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_pool: Option<InPool>,
    /// Whether its batch script has ever run.
    pub has_begun: bool,
    pub state: ManagedState,
    pub submitted_at: i64,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
    pub recoveries: u32,
    pub exit_code: Option<i32>,
    pub reason: Option<Reason>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_rank: Option<u32>,
    /// The nodes that this attempt has had itself requeued away from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoided: Vec<String>,
    /// Why it waits, or more on why it ended.
    pub details: Option<String>,
}

/// A run's place in Slurm, or a member's in a batch of its pool. It is stored before it is asked for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The Slurm job's name.
    pub tag: String,
    /// Its index, in an array.
    pub index: Option<u32>,
    /// `None` until Slurm is known to have it.
    pub id: Option<String>,
    pub at: i64,
}

impl RunRecord {
    /// A pool's member has none of its own.
    pub fn slurm_id(&self) -> Option<String> {
        let slot = self.slot.as_ref().filter(|_| self.as_member().is_none())?;
        let id = slot.id.as_ref()?;
        Some(slot.index.map_or(id.clone(), |index| format!("{id}_{index}")))
    }

    /// The name of its submission or batch. `None` while the daemon holds it back.
    pub fn tag(&self) -> Option<&str> {
        self.slot.as_ref().map(|slot| slot.tag.as_str())
    }

    /// Its position in its sweep.
    pub fn member(&self) -> u32 {
        self.job - self.launch
    }

    pub fn is_racing(&self) -> bool {
        self.site.is_empty()
    }

    pub fn site_key(&self) -> SiteKey {
        SiteKey { name: self.site.clone(), file: self.sites_file.clone() }
    }

    pub fn logs(&self) -> String {
        if self.as_member().is_some() {
            return self.dir.clone();
        }
        format!("{}/jobs/{}", self.dir, if self.is_script { self.attempt + 1 } else { 1 })
    }
}
