//! A script for plain sbatch, with the task written into it.

use super::blueprint::{HOLD, ONCE};
use super::{Batch, JobSpec};
use crate::base::shell;
use crate::base::shell::quote;
use crate::model::task::{Mode, Source, Task, Workdir};

/// The script and its notices. `base` is the shared directory; `None` means the home.
pub fn standalone(
    batch: &Batch<'_>,
    task: &Task,
    job: &JobSpec,
    base: Option<&str>,
    hold: bool,
) -> (String, Vec<String>) {
    let mut notices = Vec::new();
    let base = base.map_or("$HOME".into(), quote);
    let mut places =
        format!("dir={base}/.towline/runs/$SLURM_JOB_ID-$(date +%s)\nhold=$dir/hold-1\n");
    let mut text = String::from("\n");
    for (name, _) in task.variables.secrets() {
        notices.push(format!("the secret {name} is left out; export it before you run sbatch"));
        text += &format!(": \"${{{name}?is a secret: export it before you run sbatch}}\"\n");
    }
    text += "job=$hold/jobs/1\n(umask 077 && mkdir -p \"$job\" \"$dir/home\") || exit\n";
    match &task.workdir {
        Some(Workdir::Git { url, reference }) => {
            places += "TOW_WORKDIR=$dir/home/sky_workdir\n";
            let (public, credentials) = crate::base::text::split_credentials(url);
            notices.extend(
                credentials.map(|_| "the credentials in the workdir's URL are left out".into()),
            );
            text += &format!(
                "git clone --quiet --recurse-submodules -- {} \"$TOW_WORKDIR\" || exit\n",
                quote(&public)
            );
            if let Some(reference) = reference {
                text += &format!(
                    "git -C \"$TOW_WORKDIR\" checkout --quiet {} -- || exit\n",
                    shell::quote(reference)
                );
            }
        }
        local => {
            places += "TOW_WORKDIR=$SLURM_SUBMIT_DIR\n";
            text += "ln -s \"$TOW_WORKDIR\" \"$dir/home/sky_workdir\"\n";
            if let Some(Workdir::Local(path)) = local {
                notices.push(format!(
                    "the script sends no files: run sbatch in a copy of {path} on the cluster"
                ));
            }
        }
    }
    for mount in task.mounts.iter().filter(|mount| {
        mount.mode == Mode::Copy || (mount.url().is_none() && mount.source != Source::None)
    }) {
        notices.push(format!(
            "the script does not fill file_mounts {}; only `tow launch` does",
            mount.destination
        ));
    }
    text += &job.heredocs("");
    let mut blueprint = batch.blueprint("");
    if blueprint.node_workdirs && !matches!(task.workdir, Some(Workdir::Git { .. })) {
        blueprint.node_workdirs = false;
        notices
            .push("`node_workdirs` is ignored: every node runs in the directory of sbatch".into());
    }
    (blueprint.script(&job.owner, &places, &text, if hold { &HOLD } else { &ONCE }), notices)
}
