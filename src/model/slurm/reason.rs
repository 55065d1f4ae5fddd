//! Slurm's reasons and refusals, in plain words.

/// Why a job waits. Slurm's own word follows, for searching and for the site's admins.
pub fn waiting(reason: &str) -> String {
    let has = |part: &str| reason.contains(part);
    let plain = match reason {
        "None" | "" => return "Slurm has not looked at it yet".into(),
        "CONFIGURING" => return "its nodes are booting".into(),
        "Resources" => "other jobs are using the nodes that it needs",
        "Priority" => "jobs with a higher priority are ahead of it",
        "BeginTime" => "it is set to begin later",
        "JobHeldUser" => "it is on hold; `scontrol release` lets it go",
        "JobHeldAdmin" => "an administrator has put it on hold",
        "Dependency" => "it waits for another job",
        "Reservation" => "its reservation has not begun",
        "Licenses" => "it waits for a licence",
        "Prolog" | "Cleaning" => "its nodes are being prepared",
        "PartitionDown" | "PartitionInactive" => "its partition is closed for now",
        "BadConstraints" => "no node meets its constraints, so it may never start",
        _ if is_requeued_on_hold(reason) => "it gave its nodes back, and is on hold",
        _ if is_failed_launch(reason) => {
            "a node failed to start it, so it is on hold; `scontrol release` lets it go"
        }
        _ if has("maintenance") => {
            "it would run into planned maintenance; a shorter --time may start now"
        }
        _ if has("ReqNodeNotAvail") || has("DOWN, DRAINED") => {
            "nodes that it needs are down, drained or taken by a partition of higher priority"
        }
        _ if is_forbidden(reason) => {
            "your account or QOS may not use its partition; choose another --partition, --account or --qos"
        }
        _ if reason.starts_with("QOSMin") => {
            "it asks for less than its QOS demands; ask for more, or choose another --qos"
        }
        _ if outlook(reason) == Some(Outlook::Never) => match figures(reason) {
            [Figure::Time] => "its time limit is more than is allowed; ask for a shorter --time",
            _ => "it asks for more than one job may have; ask for less, or choose another --qos",
        },
        "PartitionNodeLimit" | "PartitionConfig" => {
            "its partition does not take such a job, so it may never start"
        }
        _ if is_about_budget(reason) => "what is left of your budget does not cover it",
        _ if outlook(reason).is_some() && !reason.starts_with("Invalid") => {
            "a limit on your account or QOS holds it back; `tow check` lists them"
        }
        _ => return format!("Slurm says: {reason}"),
    };
    format!("{plain} ({reason})")
}

/// Why a job waits for good, if it has this reason while the user has no other.
pub fn alone(reason: &str) -> String {
    let plain = match is_about_budget(reason) {
        true => {
            "your budget is spent, or too small for it; ask for less, or choose another --account"
        }
        false => "it asks for more than one user may have; ask for less, or choose another --qos",
    };
    format!("{plain} ({reason})")
}

/// What a reason that concerns limits or permission says of a job's chances.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    Never,
    /// Unless the user's other jobs are the cause.
    NeverIfAlone,
    /// Only the limit itself can tell.
    Unclear,
}

pub fn outlook(reason: &str) -> Option<Outlook> {
    let has = |parts: &[&str]| parts.iter().any(|part| reason.contains(part));
    if is_forbidden(reason)
        || has(&["PerJob", "PerNode", "QOSMin", "PartitionTimeLimit", "MaxMemPerLimit"])
    {
        Some(Outlook::Never)
    } else if has(&["PerUser", "AssocMaxJobs"]) || is_about_budget(reason) {
        Some(Outlook::NeverIfAlone)
    } else {
        has(&["QOS", "Assoc", "Account", "PartitionConfig"]).then_some(Outlook::Unclear)
    }
}

fn is_forbidden(reason: &str) -> bool {
    reason.contains("NotAllowed") || reason.replace('_', " ").contains("use this partition")
}

fn is_about_budget(reason: &str) -> bool {
    let is_minutes = reason.contains("Minutes") && !reason.contains("RunMinutes");
    reason.contains("Grp") && (is_minutes || reason.contains("Wall"))
}

/// A part of a request that Towline chooses, unless the task states it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Figure {
    Time,
    Cpus,
    Memory,
}

/// The figures that a reason may be about.
pub fn figures(reason: &str) -> &'static [Figure] {
    let has = |parts: &[&str]| parts.iter().any(|part| reason.contains(part));
    match () {
        () if is_forbidden(reason) || has(&["QOSMin"]) => &[],
        () if has(&["Wall", "TimeLimit", "Minutes", "RunMins"]) => &[Figure::Time],
        () if has(&["Cpu"]) => &[Figure::Cpus],
        () if has(&["Mem"]) => &[Figure::Memory],
        () if has(&["Billing"]) => &[Figure::Cpus, Figure::Memory],
        () => &[],
    }
}

/// Whether a queued job would stay queued even if nodes were free.
pub fn wants_no_nodes(reason: &str) -> bool {
    is_our_own_doing(reason) || reason == "JobHeldAdmin" || outlook(reason).is_some()
}

/// The next step after sbatch refused a job with these words.
pub fn refusal_hint(stderr: &str) -> &'static str {
    let stderr = stderr.to_lowercase();
    let has = |parts: &[&str]| parts.iter().any(|part| stderr.contains(part));
    if has(&["maxsubmit"]) {
        "you have as many jobs as the site allows; wait for one to end, or end one with `tow down` or `tow jobs cancel`"
    } else if has(&["unrecognized option", "is ambiguous", "requires an argument"]) {
        "check `sbatch_options` in the task and the settings against `man sbatch`"
    } else if has(&["invalid qos", "qos specification"]) {
        "name a QOS that your account may use with --qos; `tow check` lists them"
    } else if has(&["maxwall"]) {
        "ask for a time that the site allows with --time"
    } else if has(&["accounting/qos policy"]) {
        "`tow check` lists your limits; change the request, or choose another --account or --qos"
    } else if has(&["time limit", "timelimit", "walltime", "wall time", "runtime", "--time"]) {
        "ask for a time that the site allows with --time"
    } else if has(&["account", "project", " -a "]) {
        "name your account with --account; `tow check` lists yours"
    } else if has(&["--mem", "mem-per", "--gpus", "--gres", "gpu:", "type of gpu", "gpu type"]) {
        "the site wants this asked for in another form; `tow check --fix` finds and saves it, or set `request_gpus` or `request_memory`"
    } else if has(&["feature"]) {
        "check the `constraint` in `sbatch_options` against `sinfo -o '%P %f'`"
    } else if has(&["configuration is not available", "memory spec", "gres", "node count"]) {
        "compare the request with `tow gpus list -v`"
    } else if has(&["partition", "permission denied"]) {
        "choose another partition with --partition"
    } else {
        "`tow check --fix` tries other forms of request; `sbatch_options` adds a directive and `omit_directives` drops one"
    }
}

/// Whether sbatch refused a job only because there are too many.
pub fn is_submit_limit(refusal: &str) -> bool {
    let signs = [
        "MaxSubmit",
        "GrpSubmit",
        "queue full",
        "temporarily unable to accept",
        "Resource temporarily unavailable",
    ];
    signs.iter().any(|sign| refusal.contains(sign))
}

pub fn is_access_denied(refusal: &str) -> bool {
    refusal.contains("Access/permission denied")
}

pub fn is_dependency_problem(refusal: &str) -> bool {
    refusal.contains("Job dependency problem")
}

pub fn is_held(reason: &str) -> bool {
    reason.starts_with("JobHeld")
}

/// After `scontrol requeuehold`.
pub fn is_requeued_on_hold(reason: &str) -> bool {
    reason.replace('_', " ").starts_with("job requeued in held state")
}

pub fn is_about_nodes(reason: &str) -> bool {
    reason.contains("ReqNodeNotAvail") || reason.contains("DOWN, DRAINED")
}

/// Whether a job that waits for this reason may never start.
pub fn may_be_for_good(reason: &str) -> bool {
    let signs =
        ["Partition", "BadConstraints", "PerJob", "InvalidAccount", "InvalidQOS", "NotAllowed"];
    is_about_nodes(reason) || signs.iter().any(|sign| reason.contains(sign))
}

/// Whether a job waits only because it was told to.
pub fn is_our_own_doing(reason: &str) -> bool {
    ["Dependency", "JobArrayTaskLimit", "JobHeldUser", "BeginTime"].contains(&reason)
}

/// Whether Slurm has put a job on hold because a node could not start it.
pub fn is_failed_launch(reason: &str) -> bool {
    reason.contains("launch failed") || reason.contains("launch_failed")
}
