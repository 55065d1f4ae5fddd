//! What a launch keeps on a site: snapshots of the user's files, scripts, and secrets.

use std::collections::BTreeSet;

use super::Managed;
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::paths::random_hex;
use crate::render::{self, FORGET_SECRETS};
use crate::shell::{self, quote};
use crate::site::Site;
use crate::store::{LaunchRecord, RunFilter, RunRecord, TargetRecord};
use crate::sync::{Sources, Synced, Target};
use crate::task::Task;

/// A command that writes a file with builtins alone, so that no secret shows in a process list.
pub fn put(path: &str, text: &str) -> String {
    format!("printf %s {} >{} || exit\n", quote(text), quote(path))
}

/// The same for a task's secrets. The name is fresh, since a host may remember the last one's removal.
pub fn put_secrets(task: usize, text: &str) -> String {
    let name = format!("jobs/{task}/secrets-{}", jiff::Timestamp::now().as_microsecond());
    format!("old=(jobs/{task}/secrets-*)\n{}rm -f \"${{old[@]}}\"\n", put(&name, text))
}

pub fn cannot_write(site: &Site, dir: &str) -> Error {
    Error::new(format!("cannot write to {dir} on {}", site.name))
        .hint("free some space there, or choose another directory with the setting `workdir`")
}

impl Managed {
    /// Sends the files, unless the site has this very snapshot. It appears whole or not at all.
    pub(super) async fn snapshot(
        &self,
        place: Target<'_>,
        root: &str,
        name: &str,
        task: &Task,
        sources: Sources,
        caller: &Caller,
    ) -> Result<Synced> {
        let _turn = self.uploading.lock().await;
        let (site, done) = (place.site, format!("{root}/snapshots/{name}"));
        if site.run(caller, &format!("touch -c {0} && [[ -d {0} ]]", quote(&done))).await?.status
            == 0
        {
            return Ok(place.foresee(&sources));
        }
        let fresh = format!("{done}.{}", random_hex(8));
        let place = Target { id: &fresh, dir: &fresh, ..place };
        place.check(&sources, caller).await?;
        let store = &self.services.store;
        let synced = place.sync(task, sources, store, caller).await;
        store.remove_allocation(&fresh)?;
        let finish = format!(
            "{} && {{ [[ ! -e {1}/mounts ]] || find {1}/mounts -type f -exec chmod a-w {{}} +; mv -T {1} {2} || [[ -d {2} ]]; }}",
            Target::make_directory(&fresh),
            quote(&fresh),
            quote(&done)
        );
        let script = format!(
            "{}; status=$?; rm -rf {}; exit $status",
            if synced.is_ok() { &finish } else { ":" },
            quote(&fresh)
        );
        site.run(caller, &script).await?.or(|| cannot_write(site, &done))?;
        synced
    }

    /// Makes the launch's directory, and runs `more` in it. `runs` are all that the site has of it.
    pub(super) async fn furnish(
        &self,
        site: &Site,
        launch: &LaunchRecord,
        runs: &[RunRecord],
        more: &str,
        caller: &Caller,
    ) -> Result<()> {
        let target = launch.target(&site.name);
        let dir = launch.dir(target);
        let mut script = format!(
            "umask 077 && mkdir -p {0} && cd {0} && mkdir -p states slurm jobs/{{0..{1}}} || exit\n",
            quote(&dir),
            launch.stages.len() - 1
        );
        for (index, stage) in target.stages.iter().enumerate() {
            script += &put(
                &format!("batch-{index}.sh"),
                &stage.blueprint.managed(&launch.token, &dir, launch.first, &stage.text),
            );
        }
        let snapshots: String =
            target.stages.iter().map(|stage| format!("{}\n", stage.snapshot)).collect();
        let about = serde_json::json!({"format": render::FORMAT, "site": site.name, "launch": launch, "runs": runs});
        script += &[
            put("snapshots", &snapshots),
            put("expected", &format!("{}\n", runs.len())),
            put("launch.json", &about.to_string()),
        ]
        .concat();
        site.run(caller, &(script + more)).await?.or(|| cannot_write(site, &dir)).map(drop)
    }

    /// The jobs do this themselves, unless Slurm ends the last one.
    pub(super) async fn forget_secrets(
        &self,
        site: &Site,
        runs: &[RunRecord],
        caller: &Caller,
    ) -> Result<()> {
        let mut dirs = BTreeSet::new();
        for own in runs.chunk_by(|one, next| one.launch == next.launch) {
            if own.iter().all(|run| run.state.is_final() || run.site != site.name) {
                let launch = self.services.store.launch(own[0].launch)?;
                let busy = self.services.store.busy_sites(&RunFilter::launch(&launch))?;
                dirs.extend(
                    (!launch.secrets.is_empty() && !busy.contains(&site.name))
                        .then(|| launch.dir(launch.target(&site.name))),
                );
            }
        }
        if !dirs.is_empty() {
            site.run(
                caller,
                &format!(
                    "for dir in {}; do (cd \"$dir\" && {FORGET_SECRETS}); done",
                    shell::join(dirs)
                ),
            )
            .await?;
        }
        Ok(())
    }
}

impl RunRecord {
    /// Gives a run that has no place in Slurm to a site.
    pub(super) fn assign(&mut self, launch: &LaunchRecord, target: &TargetRecord) {
        let placement = &target.stages[self.task as usize].placement;
        let options = target.stages[self.task as usize].blueprint.arguments("");
        self.begins_later = options.iter().any(|option| option.starts_with("--begin"));
        self.launch_dir = launch.dir(target);
        let job = format!("{}/{}", self.launch_dir, launch.first + self.member());
        self.dir = format!("{job}/task-{}", self.task);
        self.workdir =
            format!("{}/home/sky_workdir", if launch.in_series { &job } else { &self.dir });
        (self.site, self.partition, self.resources) =
            (target.site.clone(), placement.partition.clone(), placement.resources());
    }

    /// As it was before it was submitted.
    pub(super) fn renew(&mut self) {
        (self.slot, self.leaving, self.state) = (None, false, Default::default());
        (self.started_at, self.ended_at, self.recoveries) = (None, None, 0);
        (self.exit_code, self.reason, self.details) = (None, None, None);
    }
}
