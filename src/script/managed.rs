//! The scripts of managed jobs. One batch script serves every member of a sweep.

use super::layout::SHARD;
use serde::{Deserialize, Serialize};

use super::blueprint::Driver;
use super::{Blueprint, JobSpec, PlainScript, PoolRole, Stored};
use crate::base::shell::{assign, export, quote};
use crate::model::task::{Assignment, Recovery};

/// Every job reads this file. `jobs retry` adds its new values at the end.
const MEMBERS: &str = "members.sh";
/// Has a host forget its cached copy of that file, as `tow_notice` does for a task. It comes before the
/// user's variables, which may change `PATH`.
const NOTICE_MEMBERS: &str = "{ command link / \"$TOW_LAUNCH/members.sh\"; command stat --cached=never \"$TOW_LAUNCH/members.sh\"; } >/dev/null 2>&1 || :\n";

pub(super) const PARTS: &[&str] = &[
    part!("states"),
    part!("mail"),
    part!("notify"),
    part!("managed"),
    part!("hangs"),
    part!("bad_nodes"),
];
const DRIVER: Driver = Driver(&[PARTS], "run_managed");

/// One task of a launch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stage {
    pub job: JobSpec,
    pub index: usize,
    pub recovery: Recovery,
    /// The name of its snapshot's directory.
    pub snapshot: String,
    /// The snapshot of a newer workdir, which the job lays over its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overlay: Option<String>,
    pub order: Order,
    pub has_secrets: bool,
    #[serde(default)]
    pub callback: Option<Callback>,
    /// By the site's clock. A job that starts later is cancelled.
    #[serde(default)]
    pub start_by: Option<i64>,
    /// It runs in the place of a task. Only the variables of `job` count then.
    #[serde(default)]
    pub script: Option<PlainScript>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<PoolRole>,
}

/// An `event_callback`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Callback {
    pub script: String,
    pub task_name: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// It shares the job's workdir, and starts when the task before it has succeeded.
    InSeries { alone: bool },
    /// It has its own, and may end so many seconds after the primary tasks.
    Beside { primaries: Vec<usize>, outlasts_by: Option<u32> },
}

/// A task's place in its launch, for SkyPilot's variables.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ManagedIdentity {
    pub jobs: u32,
    pub tasks: u16,
    pub index: usize,
    pub group: Option<String>,
}

/// Shell text that sets each member's own variables, or with `secret` its secrets.
pub fn member_variables(
    members: impl Iterator<Item = (u32, impl AsRef<[Assignment]>)>,
    secret: bool,
) -> String {
    let mut cases = String::new();
    for (index, variables) in members {
        let own: String = variables
            .as_ref()
            .iter()
            .filter(|own| own.secret == secret)
            .map(|own| export(&own.name, &own.value))
            .collect();
        if !own.is_empty() {
            cases += &format!("{index})\n{own};;\n");
        }
    }
    if cases.is_empty() { cases } else { format!("case ${{TOW_MEMBER:-}} in\n{cases}esac\n") }
}

/// The files that give a launch's jobs their own variables, by their names in its directory. `members`
/// come in order.
pub fn member_files(
    jobs: u32,
    members: impl Iterator<Item = (u32, Vec<Assignment>)>,
) -> impl Iterator<Item = (String, String)> {
    let mut members = members.peekable();
    member_file_names(jobs).zip(0..).map(move |(name, shard)| {
        if jobs > SHARD && name == MEMBERS {
            return (name, format!(". \"$TOW_LAUNCH/members-$((TOW_MEMBER / {SHARD})).sh\"\n"));
        }
        let own = std::iter::from_fn(|| members.next_if(|(member, _)| member / SHARD == shard));
        (name, member_variables(own, false))
    })
}

pub fn member_file_names(jobs: u32) -> impl Iterator<Item = String> {
    let shards = if jobs > SHARD { jobs.div_ceil(SHARD) } else { 0 };
    (0..shards).map(|shard| format!("members-{shard}.sh")).chain([MEMBERS.into()])
}

/// Shell text with which a job takes the newest file of a task's secrets.
pub fn read_secrets(task: usize) -> String {
    format!(
        "for tow_file in \"$TOW_LAUNCH\"/jobs/{task}/secrets-*; do :; done; . \"$tow_file\" || exit\n"
    )
}

impl ManagedIdentity {
    /// `stem` is what the ids of all tasks start with.
    pub(super) fn render(&self, stem: &str) -> String {
        let id = |index| format!("{}_\"$TOW_MANAGED\"-{index}", quote(stem));
        format!(
            "export SKYPILOT_TASK_ID={} SKYPILOT_TASK_IDS={}\n\
             export SKYPILOT_MANAGED_JOB_ID=\"$TOW_MANAGED\" SKYPILOT_JOB_RANK=\"$TOW_MEMBER\" SKYPILOT_NUM_JOBS={}\n{}",
            id(self.index),
            Vec::from_iter((0..self.tasks.into()).map(id)).join("'\n'"),
            self.jobs,
            self.group
                .as_ref()
                .map(|name| export("SKYPILOT_JOBGROUP_NAME", name))
                .unwrap_or_default()
        )
    }
}

impl Stored<Stage> {
    /// Shell text that sets the launch's variables for a plain script. It needs `TOW_LAUNCH` and `TOW_MEMBER`.
    pub fn script_variables(&self) -> String {
        let Self::Values(stage) = self else { return String::new() };
        let plain: String =
            stage.job.variables.iter().map(|(name, value)| export(name, value)).collect();
        let secrets = if stage.has_secrets { read_secrets(0) } else { String::new() };
        format!("{NOTICE_MEMBERS}{plain}. \"$TOW_LAUNCH/members.sh\" || exit\n{secrets}")
    }

    pub fn script(&self) -> Option<&PlainScript> {
        if let Self::Values(stage) = self { stage.script.as_ref() } else { None }
    }

    /// Shell text that defines `call_back`, if the task has an `event_callback`. It needs the variables `launch` and `first`.
    pub fn callback(&self) -> Option<String> {
        if let Self::Values(stage) = self { stage.render_callback() } else { None }
    }
}

impl Stage {
    fn render_callback(&self) -> Option<String> {
        let Callback { script, task_name } = self.callback.as_ref()?;
        let variables = format!(
            "{NOTICE_MEMBERS}{}. \"$TOW_LAUNCH/members.sh\"\n",
            self.job.callback_variables(task_name)
        );
        Some(format!(
            "task={}\n# shellcheck disable=SC2016\n{}# shellcheck disable=SC2016\n{}{}",
            self.index,
            assign("callback", script),
            assign("callback_variables", &variables),
            super::blueprint::body(part!("callback"))
        ))
    }

    /// The part of the script that holds the task. Its arguments are `MEMBER.ATTEMPT`, one for each
    /// element of the array.
    fn render(&self) -> String {
        let Self { index, recovery, .. } = self;
        let numbers = |all: &mut dyn Iterator<Item = String>| all.collect::<Vec<_>>().join(" ");
        let (own, after, primaries, outlast) = match &self.order {
            Order::InSeries { .. } => {
                ("", index.checked_sub(1).map(|n| n.to_string()), String::new(), 0)
            }
            Order::Beside { primaries, outlasts_by } => {
                let watched = primaries.iter().filter(|_| outlasts_by.is_some());
                (
                    "/task-$task",
                    None,
                    numbers(&mut watched.map(usize::to_string)),
                    outlasts_by.unwrap_or(0),
                )
            }
        };
        let (mut job, mut own, mut worker) = (self.job.clone(), own, String::new());
        if let Some(PoolRole::Worker { home, sweep }) = &self.pool {
            (job.run, job.options.keep_daemons) = (Some(part!("pool/run").into()), true);
            // As on a new machine, `setup` finds nothing of an earlier worker's.
            own = "/start-$attempt-${SLURM_RESTART_COUNT:-0}";
            worker = Self::render_worker(home, sweep.as_deref());
        }
        let mut closing = String::from(". \"$TOW_LAUNCH/members.sh\" || exit\n");
        if self.has_secrets {
            closing += &read_secrets(*index);
        }
        [
            format!("task={index} max_errors={} max_slots={} grace={} outlast={outlast}\n", recovery.on_errors, recovery.on_timeout, recovery.grace),
            assign("max_silence", &recovery.silence()),
            assign("free_codes", &numbers(&mut recovery.exit_codes.iter().map(u8::to_string))),
            assign("timeout_signal", recovery.signal.as_deref().unwrap_or("TERM")),
            assign("after", &after.unwrap_or_default()),
            assign("primaries", &primaries),
            assign("in_series", if matches!(self.order, Order::InSeries { alone: false }) { "1" } else { "" }),
            "shift \"${SLURM_ARRAY_TASK_ID:-0}\"\nmember=${1%.*} attempt=${1#*.}\n".into(),
            "[[ ! -e $launch/retries/$member.$task.$((attempt + 1)) ]] || { echo 'tow: another computer has retried this job' >&2 && exit 1; }\n".into(),
            "export TOW_LAUNCH=$launch TOW_MEMBER=$member TOW_MANAGED=$((first + member))\n".into(),
            format!("export TOW_SNAPSHOT=${{launch%/jobs/*}}/snapshots/{}\n", quote(&self.snapshot)),
            format!("dir=$launch/$TOW_MANAGED{own}\nhold=$launch/$TOW_MANAGED/task-$task\njob=$hold/jobs/1\n"),
            "TOW_WORKDIR=$dir/home/sky_workdir\n".into(),
            "[[ -z $TOW_PRIVATE_HOME ]] || TOW_PRIVATE_HOME=$dir/home\n".into(),
            "mounts+=(\"${launch%/jobs/*}:${launch%/jobs/*}\")\npython_on_nodes=1 has_manifest=1\ntrap '' USR2\n".into(),
            "(umask 077 && mkdir -p \"$job\" \"$dir/home\") || exit\n".into(),
            job.heredocs(&closing),
            worker,
            self.start_by.map(|at| format!("start_by={at}\n")).unwrap_or_default(),
            self.render_callback().unwrap_or_default(),
            self.overlay.as_ref().map(|name| assign("overlay", name) + super::blueprint::body(part!("overlay"))).unwrap_or_default(),
        ]
        .concat()
    }
}

impl Blueprint {
    /// `launch` is the launch's directory, and `first` the id of its first job.
    pub fn managed(&self, name: &str, launch: &str, first: u32, stage: &Stored<Stage>) -> String {
        if let Some(script) = stage.script() {
            return script.render(self, (launch, first), stage.script_variables());
        }
        let driver = match stage {
            Stored::Values(stage) => match stage.pool {
                Some(PoolRole::Member(_)) => return stage.render_members(first),
                Some(PoolRole::Worker { .. }) => &super::pool::DRIVER,
                None => &DRIVER,
            },
            Stored::Rendered(_) => &DRIVER,
        };
        let task = &stage.render(Stage::render);
        self.script(
            name,
            &format!("{}first={first} shard_size={SHARD}\n", assign("launch", launch)),
            task,
            driver,
        )
    }
}
