//! Asks a site what the user's accounts and QOSes allow, and how much of that is in use.

use std::time::{Duration, Instant};

use super::Site;
use super::cluster::RefusalReason;
use crate::base::caller::Caller;
use crate::base::error::Result;
use crate::base::shell::quote;
use crate::base::{locked, shell, timing};
use crate::model::slurm::partition::Partition;
use crate::model::slurm::policy::Policy;
use crate::model::slurm::{TimeLimit, job, partition, policy, usage};

impl Site {
    /// `config` is what `scontrol show config` printed. A database that refuses or is slow hides
    /// the accounts, and does not fail the launch.
    pub(super) async fn read_policy(&self, config: &str, caller: &Caller) -> Result<Policy> {
        let (mut policy, settings) = (Policy::of_config(config), partition::config(config));
        if settings.get("AccountingStorageType").is_some_and(|kind| kind.ends_with("slurmdbd")) {
            let cluster = settings.get("ClusterName").copied().unwrap_or_default();
            let arguments = [cluster, &policy::association_format(), &policy::qos_format()];
            let script =
                format!("{}show_accounts {}", include_str!("accounts.sh"), shell::join(arguments));
            let output = self.pool.run(caller, &script, timing::SURVEY).await?;
            if output.has("whole") {
                policy.read(
                    &output.text("user"),
                    &output.text("associations"),
                    &output.text("qos"),
                );
            }
            if policy.enforces_limits && policy.associations.is_empty() {
                let script = "scontrol show assoc_mgr flags=qos";
                let output = self.pool.run(caller, script, timing::SURVEY).await?;
                policy.known_times = usage::qos_times(&output.text(""));
            }
        }
        *locked(&self.policy) = Some((Instant::now(), policy.clone()));
        Ok(policy)
    }

    pub(super) fn known_policy(&self) -> Option<Policy> {
        let known = locked(&self.policy).clone()?;
        (known.0.elapsed() < timing::SITE_SETUP_CACHE).then_some(known.1)
    }

    /// Makes the next `facts` read the accounts again, unless they were read within `age`.
    pub fn forget_policy(&self, age: Duration) -> bool {
        locked(&self.policy).take_if(|(read_at, _)| read_at.elapsed() >= age).is_some()
    }

    /// The partition, account and QOS that a job with these arguments really gets, since a submit
    /// filter may change them. Only a job can show that, so one is submitted on hold and cancelled.
    pub async fn filtered(
        &self,
        caller: &Caller,
        directory: &str,
        arguments: &[String],
    ) -> Result<Option<[String; 3]>> {
        let script = format!(
            "cd {} 2>/dev/null; {}show_filtered {}",
            quote(directory),
            include_str!("accounts.sh"),
            shell::join(arguments)
        );
        let output = self.pool.run_once(caller, &script, timing::CALL).await?;
        let fields: Vec<_> = output.text("").trim().split('|').map(String::from).collect();
        Ok(fields.try_into().ok())
    }

    /// Those of the partitions that take no job from this login node. Only the controller knows
    /// by which name it goes.
    pub async fn closed_to_host(&self, caller: &Caller, partitions: &[Partition]) -> Vec<String> {
        let mut closed = Vec::new();
        for partition in partitions.iter().filter(|partition| partition.limits_submit_hosts) {
            let arguments = [format!("--partition={}", partition.name)];
            let verdict = self.would_accept(caller, ".", &arguments).await;
            if verdict.is_err_and(|refusal| refusal.reason == RefusalReason::Forbidden) {
                closed.push(partition.name.clone());
            }
        }
        closed
    }

    /// When a preempted job's grace period ends. squeue hides that for a job with no time limit.
    pub async fn end_of_grace(&self, caller: &Caller, id: &str) -> Option<i64> {
        let script = format!("{}show_grace {}", include_str!("accounts.sh"), quote(id));
        let output = self.run(caller, &script).await.ok()?;
        let of_qos = output.text("qos").trim().parse().ok().map(|TimeLimit(seconds)| seconds);
        let mut periods = of_qos.into_iter().chain(output.text("partition").trim().parse().ok());
        let grace = periods.find(|seconds| *seconds > 0)?;
        job::time(output.text("").trim()).map(|preempted| preempted + i64::from(grace))
    }
}

/// Prints the section `usage`, if any limit depends on it.
pub(super) fn usage_script(policy: &Policy, partitions: &[Partition]) -> String {
    let Some(names) = policy.metered(partitions) else { return String::new() };
    let [accounts, qoses] = names.map(|names| quote(&Vec::from_iter(names).join(",")).into_owned());
    format!(
        "section usage; scontrol show assoc_mgr flags=assoc,qos users=\"$(id -un)\" accounts={accounts} qos={qoses} 2>/dev/null || :\n"
    )
}
