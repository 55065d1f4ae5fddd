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
        _ if is_failed_launch(reason) => {
            "a node failed to start it, so it is on hold; `scontrol release` lets it go"
        }
        _ if has("maintenance") => {
            "it would run into planned maintenance; a shorter --time may start now"
        }
        _ if has("ReqNodeNotAvail") || has("DOWN, DRAINED") => {
            "nodes that it needs are down, drained or taken by a partition of higher priority"
        }
        _ if has("TimeLimit") || has("MaxWall") => {
            "its time limit is more than is allowed, so it may never start; launch with a shorter --time"
        }
        _ if has("PerJob") || has("PartitionNodeLimit") || has("PartitionConfig") => {
            "it asks for more than one job may have, so it may never start"
        }
        _ if reason.starts_with("QOS") || reason.starts_with("Assoc") || has("PerAccount") => {
            "you or your account are at a usage limit; it starts when other jobs end"
        }
        _ => return format!("Slurm says: {reason}"),
    };
    format!("{plain} ({reason})")
}

/// The next step after sbatch refused a job with these words.
pub fn refusal_hint(stderr: &str) -> &'static str {
    let stderr = stderr.to_lowercase();
    let has = |parts: &[&str]| parts.iter().any(|part| stderr.contains(part));
    if has(&["maxsubmit"]) {
        "you have as many jobs as the site allows; wait for one to end, or release one with `tow down`"
    } else if has(&["unrecognized option", "is ambiguous", "requires an argument"]) {
        "check `sbatch_options` in the task and the settings against `man sbatch`"
    } else if has(&["invalid qos", "qos specification"]) {
        "name a QOS that your account may use with --qos; `sacctmgr show assoc user=$USER` lists them"
    } else if has(&["time limit is", "maxwall", "walltime", "--time"]) {
        "ask for a time that the site allows with --time"
    } else if has(&["invalid account", "account is", "--account"]) {
        "name your account with --account; `sacctmgr show assoc user=$USER` lists yours"
    } else if has(&["accounting/qos policy"]) {
        "ask for less, or choose another --account or --qos"
    } else if has(&["feature"]) {
        "check the `constraint` in `sbatch_options` against `sinfo -o '%P %f'`"
    } else if has(&["configuration is not available", "memory spec", "gres", "node count"]) {
        "compare the request with `tow gpus list -v`"
    } else if has(&["partition", "permission denied"]) {
        "choose another partition with --partition"
    } else {
        "`tow render` prints the script; `sbatch_options` adds a directive and `omit_directives` drops one"
    }
}

/// Whether sbatch refused a job only because there are too many.
pub fn is_about_their_number(refusal: &str) -> bool {
    let signs = [
        "MaxSubmit",
        "GrpSubmit",
        "queue full",
        "temporarily unable to accept",
        "Resource temporarily unavailable",
    ];
    signs.iter().any(|sign| refusal.contains(sign))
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
