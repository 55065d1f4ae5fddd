//! The batch script around a user's own: that one's header, and then `sh/plain.sh`.

use serde::{Deserialize, Serialize};

use super::blueprint::body;
use super::layout::{self, SHARD};
use super::{Blueprint, FORMAT};
use crate::base::shell::{self, assign, heredoc};
use crate::model::sbatch::{Array, Script};

/// Shell text that gives back what was set aside of the profile, so that sbatch runs as if it were typed.
pub const AS_TYPED: &str = concat!(part!("inherit"), "tow_restore_variables\ntow_restore_shell\n");

/// What `tow sbatch` was given.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PlainScript {
    pub text: String,
    /// Its path below the workdir, if it is there.
    pub path: Option<String>,
    pub arguments: Vec<String>,
}

impl PlainScript {
    pub fn script(&self) -> Script {
        Script::read(&self.text)
    }

    pub fn array(&self) -> Option<Array> {
        self.script().array().ok().flatten()
    }

    /// The directory from which Slurm gets the batch script. It is the script's own, since many a script
    /// finds its files by the `Command` of `scontrol show job`.
    pub fn directory(&self, workdir: &str) -> String {
        let below = self.path.as_ref().and_then(|path| path.rsplit_once('/'));
        below.map_or(workdir.into(), |(directory, _)| format!("{workdir}/{directory}"))
    }

    /// sbatch's arguments for a trial of it.
    pub fn trial(&self, blueprint: &Blueprint) -> Vec<String> {
        self.script().arguments(&blueprint.option_names(), blueprint.own_arguments())
    }

    /// `launch` is the launch's directory, `first` the id of its first job, and `variables` the shell text that sets its variables.
    pub(super) fn render(
        &self,
        blueprint: &Blueprint,
        (launch, first): (&str, u32),
        mut variables: String,
    ) -> String {
        let script = self.script();
        // A retry submits only some members, and a script may share out its work by these.
        if let Some(array @ Array { indexes, .. }) = &self.array() {
            variables += &format!(
                "export SLURM_ARRAY_TASK_COUNT={} SLURM_ARRAY_TASK_MIN={} SLURM_ARRAY_TASK_MAX={} SLURM_ARRAY_TASK_STEP={}\n",
                indexes.len(),
                indexes[0],
                indexes[indexes.len() - 1],
                array.step()
            );
        }
        let workdir = layout::workdir(&format!("{launch}/{first}"));
        [
            // With -p, the profile's functions and options are only passed on.
            format!("#!/bin/bash -p\n{}", script.header(&blueprint.option_names())),
            format!(
                "# Written by Towline, format {FORMAT}.\n# shellcheck disable=SC1091,SC2317\n{{\n{}}}\n",
                body(part!("profile"))
            ),
            "take_variables in-job < <(/usr/bin/env -0)\n\n".into(),
            assign("launch", launch),
            assign("submitted_from", &self.directory(&workdir)),
            format!(
                "first={first} shard_size={SHARD} interpreter=({})\n",
                shell::join(script.interpreter())
            ),
            format!("arguments=({})\n\n", shell::join(&self.arguments)),
            format!("write_script() {{\n{}}}\n\n", heredoc("\"$1\"", &self.text)),
            format!("set_variables() {{\n{variables}}}\n"),
            [part!("files"), part!("signals"), part!("states"), part!("mail"), part!("notify"), part!("processes"), part!("gpu_readings"), part!("memory"), part!("sampler"), part!("plain")].map(body).concat(),
            "\nrun_plain \"$@\"\n".into(),
        ]
        .concat()
    }
}
