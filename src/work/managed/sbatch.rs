//! `tow sbatch`: a plain script as a managed job, or its array as a sweep whose jobs share one workdir.

use std::path::Path;
use std::sync::Arc;

use super::Managed;
use super::plan::Plan;
use crate::api::{Entry, JobsLaunched, Sbatch, TaskRequest};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{self, quote};
use crate::base::{paths, text, timing};
use crate::model::sbatch::{Array, Script};
use crate::model::settings::{SlurmOption, one_line};
use crate::model::task::{Assignment, Overrides, Purpose, Sweep, Workdir};
use crate::script::{OVERLAY, PlainScript, layout};
use crate::site::Site;
use crate::store::{LaunchRecord, RunRecord};
use crate::work::files::Sources;

const FLAGS: [&str; 11] = [
    "name",
    "workdir",
    "infra",
    "partition",
    "account",
    "qos",
    "time",
    "gpus",
    "cpus",
    "memory",
    "num_nodes",
];
/// They are all on sbatch's command line.
const MAX_ARGUMENT_BYTES: usize = 100 << 10;

impl Managed {
    pub async fn sbatch(
        self: &Arc<Self>,
        request: Sbatch,
        caller: &Caller,
    ) -> Result<JobsLaunched> {
        let dry_run = request.dryrun;
        let plan = caller.unless_gone(self.plan_script(request, caller)).await?;
        let at_once = plan.script.as_ref().and_then(|own| own.array()?.at_once);
        self.carry_out(plan, at_once, dry_run, caller).await
    }

    async fn plan_script(self: &Arc<Self>, mut request: Sbatch, caller: &Caller) -> Result<Plan> {
        let (name, script) = (&request.name, Script::parse(&request.name, &request.text)?);
        script.check_followable(name)?;
        if let Some(flag) = request.flags.keys().find(|flag| !FLAGS.contains(&flag.as_str())) {
            return Err(Error::usage(format!("a script takes no flag `{flag}`"))
                .hint(format!("it takes {}", text::list(FLAGS))));
        } else if request.arguments.iter().map(|word| word.len() + 1).sum::<usize>()
            > MAX_ARGUMENT_BYTES
        {
            return Err(Error::usage("the script's arguments pass the limit of 100 KiB")
                .hint("put them in a file in the workdir"));
        }
        let array = script.array()?;
        let depends_on = self.prerequisites(&request.depends_on, caller).await?;
        request.flags.entry("workdir".into()).or_insert(".".into());
        let overrides =
            Overrides { fields: Vec::from_iter(request.flags), variables: request.variables };
        let flags =
            TaskRequest { entry: Entry::Command("true".into()), overrides, config: request.config };
        let (mut header, mut loaded) =
            flags.load_all(Purpose::Managed, &self.services.paths, caller)?;
        let (mut task, settings) = loaded.swap_remove(0);
        let notify = settings.notify(request.notify.as_deref())?;
        task.name = header.name.take();
        caller.warn_all(notices(name, &script));

        let sources = Sources::scan(&task, caller, &self.services.paths.home).await?;
        let mut choices =
            self.services.place_script((name, script.text()), &task, &settings, caller).await?;
        let file_name =
            Path::new(name).file_name().map_or("sbatch".into(), |own| own.to_string_lossy());
        let job_name = task.name.as_deref().or(script.option("job-name")).unwrap_or(&file_name);
        let job_name = one_line(job_name).unwrap_or("sbatch".into());
        for choice in choices.iter_mut().filter(|_| !script.has("job-name")) {
            let options = &mut choice.candidate.scope.sbatch_options;
            options.insert("job-name".into(), SlurmOption::Value(job_name.clone()));
        }
        // An array's members share a directory, so none goes elsewhere by itself.
        choices.truncate(if array.is_some() { 1 } else { choices.len() });
        let index = |index: u32| Assignment {
            name: "SLURM_ARRAY_TASK_ID".into(),
            value: index.to_string(),
            secret: false,
        };
        let axes = Vec::from_iter(array.map(|own| own.indexes.into_iter().map(index).collect()));
        let path = match &task.workdir {
            Some(Workdir::Local(workdir)) => path_below(workdir, name, caller),
            _ => None,
        };
        header.name = Some(job_name);
        Ok(Plan {
            header,
            tasks: vec![task],
            sources: vec![sources],
            sweep: Sweep { axes, ..Sweep::of(1) },
            sites: choices.into_iter().map(|choice| vec![choice]).collect(),
            script: Some(PlainScript {
                text: script.text().into(),
                path,
                arguments: request.arguments,
            }),
            depends_on,
            races: false,
            notify,
            workers: None,
        })
    }
}

fn path_below(workdir: &str, file: &str, caller: &Caller) -> Option<String> {
    let [workdir, file] =
        [workdir, file].map(|path| caller.origin.resolve(path).canonicalize().ok());
    Some(file?.strip_prefix(workdir?).ok()?.to_str()?.into())
}

fn notices(name: &str, script: &Script) -> Vec<String> {
    let unread = script.unread_lines();
    let elsewhere = script.option("chdir").filter(|path| path.starts_with('/'));
    let all = [
        unread.first().map(|line| {
            let lines = text::and_more(format!("{name}:{line}"), unread.len());
            format!("{lines}: sbatch reads #SBATCH only at the start of a line, and before the first command")
        }),
        elsewhere.map(|path| format!("it runs in {path}, by its --chdir, and not among the files that are sent")),
        script.has("container-image").then(|| "its image must have /bin/bash, with which tow records how it ends".into()),
        script.has("wait").then(|| "its --wait is left out; tow waits unless it is given -d".into()),
    ];
    all.into_iter().flatten().collect()
}

/// What sbatch needs for some runs of a script, beside the launch's options.
pub(super) struct ScriptOrder {
    /// Each run's index in the script's array.
    pub indexes: Option<Vec<u32>>,
    pub options: Vec<String>,
    /// The batch script's path, and its arguments.
    pub command: Vec<String>,
    /// Shell text that puts it there.
    pub prepare: String,
}

impl ScriptOrder {
    pub fn new(
        plain: &PlainScript,
        runs: &[RunRecord],
        (tag, batch_script): (&str, &str),
        at_once: &str,
    ) -> Self {
        let all = plain.array().map(|array| array.indexes);
        let indexes = all.map(|all| {
            Vec::from_iter(runs.iter().filter_map(|run| all.get(run.member() as usize).copied()))
        });
        let array = indexes.as_ref().map(|own| format!("--array={}{at_once}", Array::list(own)));
        let (script, launch_dir) = (plain.script(), &runs[0].launch_dir);
        // With this directive, Pyxis runs the batch script itself in the container.
        let mounts = script.has("container-image").then(|| {
            let own = format!("{launch_dir}:{launch_dir}");
            let all = script.option("container-mounts").into_iter().chain([own.as_str()]);
            format!("--container-mounts={}", Vec::from_iter(all).join(","))
        });
        let directory = plain.directory(&runs[0].workdir);
        let path = format!("{directory}/.{tag}");
        let members = runs.iter().enumerate().map(|(at, run)| {
            let index = indexes.as_ref().and_then(|all| all.get(at)).unwrap_or(&0);
            format!("{index}:{}.{}", run.member(), run.attempt)
        });
        // Slurm fails a job, and says nothing, if its log's directory is missing. An ignored one is not sent.
        let logs = ["output", "error"]
            .into_iter()
            .filter_map(|name| Some(script.option(name)?.rsplit_once('/')?.0));
        let base = script.option("chdir").unwrap_or(".");
        let logs = logs
            .map(|path| path.replace("%x", &runs[0].name))
            .filter(|path| !path.starts_with('/') && !path.is_empty() && !path.contains('%'));
        let directories =
            logs.map(|path| format!("{base}/{path}")).filter(|path| !path.starts_with('/'));
        Self {
            prepare: format!(
                "cd {} && mkdir -p -- {} && cp {}/{batch_script} {} || exit\n",
                quote(&runs[0].workdir),
                shell::join(directories.chain([directory])),
                quote(launch_dir),
                quote(&path)
            ),
            options: array.into_iter().chain(mounts).collect(),
            command: [path, tag.into()].into_iter().chain(members).collect(),
            indexes,
        }
    }
}

/// Gives the workdir the run's files, once. A task's job does that itself, but Slurm opens a script's log there first.
pub(super) async fn fill_workdir(
    site: &Site,
    launch: &LaunchRecord,
    run: &RunRecord,
    caller: &Caller,
) -> Result<()> {
    let target = launch.target(&site.name);
    let (stage, dir) = (target.stage(run), format!("{}/{}", launch.dir(target), launch.first));
    let mut script = format!(
        "{}{}umask 077 && mkdir -p \"$dir/home\" && cd \"$dir\" || exit\n\
         [[ -e .copied-{2} ]] || {{ cp -a --reflink=auto \"$TOW_SNAPSHOT/home/.\" home && : >.copied-{2}; }} || exit\n",
        shell::assign("dir", &dir),
        shell::assign("TOW_SNAPSHOT", &layout::snapshot(&target.root, &stage.snapshot)),
        stage.snapshot,
    );
    for overlay in stage.snapshots().skip(1) {
        script += &format!(
            "overlay={overlay}\n{OVERLAY}is_as_launched() {{ :; }}\nnote() {{ echo \"$*\"; }}\nlay_over\n"
        );
    }
    let output =
        site.pool.run(caller, &script, timing::TRANSFER).await?.or(|| site.unwritable(&dir))?;
    caller.warn_all(output.text("").lines().map(String::from));
    Ok(())
}

/// The script as it is in a new workdir, if it came from the last one.
pub(super) fn read_again(
    old: &PlainScript,
    workdir: &Path,
    caller: &Caller,
) -> Result<PlainScript> {
    let Some(name) = &old.path else {
        caller.warn("the script was not in the workdir, so it stays as it was");
        return Ok(old.clone());
    };
    let script = Script::parse(name, &paths::require_text(&workdir.join(name))?)?;
    script.check_followable(name)?;
    if script.array()?.map(|array| array.indexes) != old.array().map(|array| array.indexes) {
        return Err(Error::new(format!("{name} has another --array than its jobs"))
            .hint("submit it anew with `tow sbatch`"));
    }
    Ok(PlainScript { text: script.text().into(), ..old.clone() })
}
