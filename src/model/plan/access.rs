//! Which account and QOS a job gets in a partition, and whether they may use it.

use super::SiteFacts;
use crate::model::settings::Scope;
use crate::model::slurm::partition::Partition;
use crate::model::slurm::policy::Terms;

impl SiteFacts {
    pub fn terms(&self, partition: &Partition, scope: &Scope) -> Terms {
        let stated = |name: &str, own: &Option<String>, variable: &str| {
            let set = own.as_deref().or(scope.option(name)).filter(|_| !scope.omits(name));
            set.or(self.environment.get(variable).map(String::as_str)).map(String::from)
        };
        let account = stated("account", &scope.account, "SBATCH_ACCOUNT");
        let qos = stated("qos", &scope.qos, "SBATCH_QOS");
        self.policy.terms(partition, account.as_deref(), qos.as_deref())
    }

    /// Why the user may not use the partition with these settings.
    pub fn closed(&self, partition: &Partition, scope: &Scope) -> Option<String> {
        let has_reservation =
            scope.has_option("reservation") || self.environment.contains_key("SBATCH_RESERVATION");
        match partition.needs_reservation && !has_reservation {
            true => Some("takes only jobs with a reservation".into()),
            false => refusal(partition, &self.terms(partition, scope)),
        }
    }

    /// The user's other pairs of an account and a QOS in a partition, each with the flags that
    /// choose it. Those that change least come first.
    pub(super) fn other_terms(&self, partition: &Partition, now: &Terms) -> Vec<(String, Terms)> {
        let mut all = Vec::new();
        for own in &self.policy.associations {
            for qos in &own.qoses {
                let flags = [("account", &own.account, &now.account), ("qos", qos, &now.qos)];
                let changed = flags.iter().filter(|(_, new, old)| old.as_ref() != Some(new));
                let flags: Vec<_> =
                    changed.map(|(flag, new, _)| format!("--{flag} {new}")).collect();
                all.push((flags, self.policy.terms(partition, Some(&own.account), Some(qos))));
            }
        }
        all.retain(|(flags, _)| !flags.is_empty());
        all.sort_by_key(|(flags, terms)| (flags.len(), terms.limits.len()));
        all.into_iter().map(|(flags, terms)| (flags.join(" "), terms)).collect()
    }
}

/// An account or QOS that is not known is left to Slurm.
pub(super) fn refusal(partition: &Partition, terms: &Terms) -> Option<String> {
    let account = terms.account.as_deref().unwrap_or_default();
    let qos = terms.qos.as_deref().unwrap_or_default();
    // A job may name several.
    let qoses: Vec<String> = qos.split_terminator(',').map(String::from).collect();
    if !partition.admits_user {
        Some("is only for other users".into())
    } else if terms.lacks_association || partition.accounts.refuses(&terms.lineage) {
        Some(format!("is not open to the account {account}"))
    } else {
        partition.qoses.refuses(&qoses).then(|| format!("is not open to the QOS {qos}"))
    }
}

/// Whether the partition has rules that could not be held against the user's own.
pub(super) fn is_uncertain(partition: &Partition, terms: &Terms) -> bool {
    (terms.account.is_none() && partition.accounts.is_set())
        || (terms.qos.is_none() && partition.qoses.is_set())
        || (terms.is_hidden && partition.qos.is_some())
}
