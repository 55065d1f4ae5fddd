//! `check --deep`: a tiny real job, for what only a compute node can tell.

use super::findings::Probe;
use crate::api::Finding;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::paths::random_hex;
use crate::base::shell::quote;
use crate::base::{shell, timing};
use crate::model::plan::{Candidate, SiteFacts};
use crate::model::settings::Runtime;
use crate::model::slurm::container;
use crate::model::task::Tools;
use crate::script;
use crate::site::{LIST_TOOLS, Site};

const ON_NODE: &str = r#"echo "node $SLURMD_NODENAME"; echo "token $(cat "$0" 2>/dev/null)"
echo "devices ${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}"; echo "driver $(nvidia-smi -L 2>/dev/null | head -n 1)"
echo "enroot $(enroot version 2>/dev/null)""#;

const SCRATCH_REPORT: &str = r#"{ echo "scratch ${run%/*}"; echo "noexec $noexec"; rm -rf --one-file-system "$run"; } || true"#;

/// The job ends by itself within five minutes, and is dropped if it cannot start within one. Also gives the node's tools.
pub async fn run(
    site: &Site,
    facts: &SiteFacts,
    candidate: &Candidate,
    base: &str,
    image: Option<&str>,
    caller: &Caller,
) -> Result<(Vec<Finding>, Option<Tools>)> {
    let srun = srun_for(candidate);
    let token = random_hex(16);
    let scratch = script::scratch_trial(candidate.scope.tmpdir.as_deref());
    let on_node =
        format!("{ON_NODE}\n{LIST_TOOLS}echo tools $(list_tools)\n{scratch} && {SCRATCH_REPORT}");
    let mut script = format!(
        "file={}/.towline-check-{token}; mkdir -p \"${{file%/*}}\" && echo {token} >\"$file\" || exit\ntrap 'rm -f \"$file\"' EXIT\n\
         {srun} bash -c {} \"$file\" || exit\n",
        quote(base),
        quote(&on_node)
    );
    if let Some(image) = image {
        let name = image.trim_start_matches("docker:").trim_start_matches("//");
        let runtime = facts.runtime(name, &candidate.scope).unwrap_or(Runtime::Pyxis);
        let way_in = script::one_off(name, runtime, &candidate.scope);
        script += &format!(
            "NVIDIA_VISIBLE_DEVICES=void {srun} {way_in} sh -c 'echo container ran' || true"
        );
    }
    caller.waiting(format!("Running a small job on {}", candidate.placement.place()));
    let output = site.pool.run_once(caller, &script, timing::PROLOG).await?;
    caller.waiting("");
    if output.status != 0 && output.stderr.contains("Unable to allocate resources") {
        let message = format!("no node came free for a trial job: {}", output.stderr.trim());
        let fix = "try again when `tow gpus list` shows a free GPU";
        return Ok((vec![Finding::warning("job", message, fix)], None));
    }
    let output = output
        .or(|| Error::new("a trial job failed").hint("show Slurm's words to the site's admins"))?;
    let seen = Probe(output.text(""));
    let node = seen.get("node");
    let mut found = vec![match seen.get("token") == token {
        true => Finding::ok("job", format!("{node} ran a job, and shares {base}")),
        false => Finding::error(
            "job",
            Error::new(format!("{node} does not see {base}"))
                .hint("choose a shared directory with the setting `workdir`"),
        ),
    }];
    found.push(judge_scratch(&seen, &output.stderr));
    found.extend(candidate.placement.gpu.as_ref().map(|_| judge_gpus(&seen, site.is_sandbox)));
    let pyxis = facts.runtime("", &candidate.scope) != Some(Runtime::Apptainer);
    found.extend(seen.enroot().filter(|_| pyxis));
    found.extend(image.map(|image| {
        match seen.get("container") {
            "ran" => Finding::ok("containers", format!("{image} ran")),
            _ => Finding::error(
                "containers",
                Error::new(format!("{image} did not run"))
                    .quoting(&output.stderr)
                    .hint(container::hint(&output.stderr)),
            ),
        }
    }));
    Ok((found, Some(seen.get("tools").split_whitespace().map(String::from).collect())))
}

/// An srun that asks for the same as the placement, on one node.
fn srun_for(candidate: &Candidate) -> String {
    let mut arguments =
        script::sbatch_arguments("tow-check", &candidate.placement, &candidate.scope);
    let shared = [
        "job-name",
        "partition",
        "gres",
        "constraint",
        "cpus-per-task",
        "mem",
        "mem-per-cpu",
        "mem-per-gpu",
        "gpus",
        "gpus-per-node",
        "account",
        "qos",
        "reservation",
    ];
    arguments
        .retain(|argument| shared.iter().any(|name| argument.starts_with(&format!("--{name}="))));
    format!(
        "srun --immediate=60 --time=5 --nodes=1 --ntasks=1 --chdir=/ {}",
        shell::join(arguments)
    )
}

fn judge_scratch(seen: &Probe, stderr: &str) -> Finding {
    let node = seen.get("node");
    match (seen.get("scratch"), seen.get("noexec")) {
        ("", _) => Finding::error(
            "scratch",
            Error::new(format!("{node} has no directory for a job's own files"))
                .quoting(stderr)
                .hint("choose one on the nodes' own disks with the setting `tmpdir`"),
        ),
        (path, "") => Finding::ok("scratch", format!("programs can run in {path}")),
        (path, _) => Finding::warning(
            "scratch",
            format!(
                "programs cannot run in {path} on {node}, so Apptainer cannot start, and managed jobs keep their Python packages on shared storage"
            ),
            "choose another directory on the nodes' own disks with the setting `tmpdir`",
        ),
    }
}

fn judge_gpus(seen: &Probe, is_simulated: bool) -> Finding {
    let node = seen.get("node");
    match (seen.get("devices"), seen.get("driver")) {
        ("", _) => Finding::warning(
            "gpus",
            format!("the job on {node} was given no device"),
            "an admin checks File= in gres.conf",
        ),
        (devices, "") if is_simulated => {
            Finding::ok("gpus", format!("Slurm gave device {devices}, which is simulated"))
        }
        (devices, "") => Finding::warning(
            "gpus",
            format!("Slurm gave device {devices}, but nvidia-smi on {node} shows none"),
            "if these are NVIDIA GPUs, an admin checks the driver",
        ),
        (_, driver) => Finding::ok("gpus", driver),
    }
}
