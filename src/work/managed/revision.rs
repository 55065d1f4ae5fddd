//! The new files and resources of `jobs retry`.
//!
//! A *revision* is a copy of a task's stage with those changes, and has a batch script of its own. Only
//! the retried runs point to it, so the rest of their sweep goes on as it was launched. New files are a
//! second snapshot, which the job lays over its workdir as it starts; see `script/sh/overlay.sh`.

use std::collections::BTreeMap;
use std::path::Path;

use super::plan::check_grace;
use super::words::name_jobs;
use super::{Managed, sbatch, snapshot};
use crate::api::JobsRetry;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::model::filter::RunFilter;
use crate::model::task::{Destination, Task, Workdir};
use crate::script::Stored;
use crate::store::{LaunchRecord, LocalSource, PlacedStage, RunRecord, SiteKey, StageRecord};
use crate::work::claims::Claim;
use crate::work::files::Sources;
use crate::work::placement::Resize;

const WORKDIR: Destination = Destination::Workdir(String::new());

/// What a retry was given.
pub struct Changes {
    workdir: Option<Sources>,
    resize: Resize,
    has_gpus: bool,
}

/// Those for one launch on one site.
#[derive(Clone)]
pub struct Revisions {
    pub launch: u32,
    pub site: SiteKey,
    /// By the task and the revision of the runs that get it: its name, and itself.
    stages: BTreeMap<(u32, Option<String>), (String, PlacedStage)>,
    /// That of a new workdir, once it is sent.
    git_commit: Option<Option<String>>,
}

impl Changes {
    /// It needs no site, so a wrong flag or path is found first.
    pub async fn read(request: &JobsRetry, own_home: &Path, caller: &Caller) -> Result<Self> {
        let JobsRetry { gpus, memory, time, .. } = request;
        let resize = Resize::new(&[("gpus", gpus), ("memory", memory), ("time", time)], true)?;
        let task = Task { workdir: request.workdir.clone().map(Workdir::Local), ..Task::default() };
        let sources = Sources::scan(&task, caller, own_home).await?;
        Ok(Self { workdir: task.workdir.map(|_| sources), resize, has_gpus: gpus.is_some() })
    }

    pub fn is_empty(&self) -> bool {
        self.workdir.is_none() && self.resize.is_empty()
    }
}

impl Revisions {
    pub fn none(launch: u32, site: &SiteKey) -> Self {
        Self { launch, site: site.clone(), stages: BTreeMap::new(), git_commit: None }
    }

    pub fn added_to(&self, mut launch: LaunchRecord) -> LaunchRecord {
        for target in launch.targets.iter_mut().filter(|target| target.site == self.site.name) {
            target.revisions.extend(self.stages.values().cloned());
        }
        launch
    }

    /// `launch` must have them.
    pub fn apply(&self, run: &mut RunRecord, launch: &LaunchRecord) {
        let Some((name, _)) = self.stages.get(&(run.task, run.revision.clone())) else { return };
        run.revision = Some(name.clone());
        run.assign(launch, launch.target(&self.site.name));
        self.git_commit.iter().for_each(|commit| run.git_commit.clone_from(commit));
    }
}

impl Managed {
    /// Fits the chosen runs' new resources, and says which of their files are out of date. It changes nothing.
    pub(super) async fn plan_revisions(
        &self,
        id: u32,
        key: &SiteKey,
        is_chosen: impl Fn(&RunRecord) -> bool,
        changes: &Changes,
        caller: &Caller,
    ) -> Result<Revisions> {
        let launch = self.services.store.launch(id)?;
        let named = |jobs: std::vec::IntoIter<u32>| {
            if launch.version().is_some() { "the sweep's workers".into() } else { name_jobs(jobs) }
        };
        let mut alike = BTreeMap::<_, (RunRecord, Vec<u32>)>::new();
        for run in self.services.store.each_run(&RunFilter::launch(&launch).on(key))? {
            let run = run?;
            if is_chosen(&run) {
                let (job, kind) = (run.job, (run.task, run.revision.clone()));
                alike.entry(kind).or_insert((run, Vec::new())).1.push(job);
            }
        }
        let (mut stages, mut outdated) = (BTreeMap::new(), indexmap::IndexMap::<_, Vec<_>>::new());
        for (kind, (run, jobs)) in alike {
            let mut stage = launch.target(&key.name).stage(&run).clone();
            let is_new =
                |own: &&LocalSource| own.destination == WORKDIR && changes.workdir.is_some();
            for source in stage.sources.iter().filter(|own| !is_new(own)) {
                if self.has_changed(source, &stage, caller).await {
                    let place = (source.root.clone(), source.destination == WORKDIR);
                    outdated.entry(place).or_default().extend(&jobs);
                }
            }
            if changes.is_empty() {
                continue;
            }
            if matches!(stage.task, Stored::Rendered(_))
                && (changes.workdir.is_some() || changes.has_gpus)
            {
                return Err(Error::new(format!(
                    "job {} was launched by an older tow, so its files and GPUs cannot be changed",
                    run.job
                ))
                .hint("leave out --workdir and --gpus, or launch it anew"));
            }
            if run.is_script {
                self.revise_script(key, &mut stage, changes, caller).await?;
            } else if !changes.resize.is_empty() {
                let task = run.task_name.clone().unwrap_or(run.task.to_string());
                let title = match launch.stages.len() {
                    1 => named(jobs.into_iter()),
                    _ => format!("task {task} of job {}", run.job),
                };
                let about = &launch.stages[run.task as usize];
                self.resize(key, &mut stage, about, &title, changes, caller).await?;
            }
            stages.insert(kind, (random_hex(8), stage));
        }
        for ((root, is_workdir), mut jobs) in outdated {
            jobs.dedup();
            let (root, jobs) = (root.display().to_string(), named(jobs.into_iter()));
            let remedy = match is_workdir {
                true => format!("--workdir {} sends them", quote(&root)),
                false => "only a new launch sends file mounts".into(),
            };
            caller.warn(format!(
                "the snapshot of {jobs} is older than the files in {root}; {remedy}"
            ));
        }
        Ok(Revisions { launch: id, site: key.clone(), stages, git_commit: None })
    }

    /// False if it is gone or unreadable, since there is then nothing newer to send.
    async fn has_changed(
        &self,
        source: &LocalSource,
        stage: &PlacedStage,
        caller: &Caller,
    ) -> bool {
        // The scan's notices were given at the launch.
        let quiet = Caller::background(caller.origin.clone());
        let roots = vec![(source.destination.clone(), source.root.clone())];
        Sources::again(roots, &quiet, &self.services.paths.home).await.is_ok_and(|mut now| {
            now.leave_out(&stage.blueprint.mounts.all, &quiet);
            now.local().iter().any(|own| own.fingerprint != source.fingerprint)
        })
    }

    /// Slurm is asked even if only the script is new, since its own lines may ask for more.
    async fn revise_script(
        &self,
        key: &SiteKey,
        stage: &mut PlacedStage,
        changes: &Changes,
        caller: &Caller,
    ) -> Result<()> {
        let PlacedStage { placement, blueprint, task: Stored::Values(task), .. } = stage else {
            return Ok(());
        };
        let Some(plain) = &mut task.script else { return Ok(()) };
        let before = plain.script();
        for (_, root) in changes.workdir.iter().flat_map(Sources::roots) {
            *plain = sbatch::read_again(plain, &root, caller)?;
        }
        let site = self.reach(key, caller).await?;
        (*placement, *blueprint) = self
            .services
            .refit_script(&site, (&before, &plain.script()), blueprint, &changes.resize, caller)
            .await?;
        Ok(())
    }

    async fn resize(
        &self,
        key: &SiteKey,
        stage: &mut PlacedStage,
        about: &StageRecord,
        title: &str,
        changes: &Changes,
        caller: &Caller,
    ) -> Result<()> {
        let (site, gpus) = (self.reach(key, caller).await?, stage.placement.gpus_per_node());
        let PlacedStage { placement, blueprint, task, .. } = stage;
        self.services.refit(&site, title, placement, blueprint, &changes.resize, caller).await?;
        check_grace(placement, &about.recovery, "give a longer --time")?;
        if !about.points.is_empty() && placement.gpus_per_node() != gpus {
            let ranks = about.points.len();
            caller.warn(format!("`per_host` stays as it was launched, with {ranks} ranks"));
        }
        if let Stored::Values(task) = task {
            task.job.refit(placement);
        }
        Ok(())
    }

    /// Sends a new workdir to each site, once. `clean` leaves the snapshots alone while the result is held.
    pub(super) async fn send_overlays(
        &self,
        all: impl Iterator<Item = &mut Revisions>,
        changes: &Changes,
        caller: &Caller,
    ) -> Result<BTreeMap<String, Claim>> {
        let mut claims = BTreeMap::new();
        let Some(workdir) = &changes.workdir else { return Ok(claims) };
        for revisions in all {
            let site = self.reach(&revisions.site, caller).await?;
            let launch = self.services.store.launch(revisions.launch)?;
            let root = &launch.target(&site.name).root;
            for (_, stage) in revisions.stages.values_mut() {
                let mut sources = workdir.clone();
                sources.leave_out(&stage.blueprint.mounts.all, caller);
                let local = sources.local();
                stage.sources.retain(|own| own.destination != WORKDIR);
                sources.leave_to_mounts(&stage.sources);
                stage.sources.extend(local);

                let in_container = stage.placement.image.is_some();
                let family = sources.snapshot_name(in_container);
                if !claims.contains_key(&family) {
                    claims.insert(family.clone(), self.services.claims.for_use(&family).await);
                }
                let place = snapshot::target(&site, in_container, false);
                let task = Task::default();
                let sending = self.snapshot(place, root, &task, sources, caller);
                let (name, synced) = caller.unless_gone(sending).await?;
                if let Stored::Values(task) = &mut stage.task {
                    task.overlay = Some(name);
                }
                revisions.git_commit = Some(synced.git_commit);
            }
        }
        Ok(claims)
    }
}
