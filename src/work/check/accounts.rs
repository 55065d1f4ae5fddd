//! Tells the user's accounts, QOSes and limits. No I/O.

use indexmap::IndexSet;

use crate::api::Finding;
use crate::base::text;
use crate::model::plan::SiteFacts;
use crate::model::settings::Settings;
use crate::model::slurm::limit::{Limit, Rule};

pub fn findings(facts: &SiteFacts, settings: &Settings) -> Vec<Finding> {
    let policy = &facts.policy;
    let mut lines = IndexSet::new();
    for own in &policy.associations {
        let marked = |name: &String, default: Option<&String>| {
            format!("{name}{}", if Some(name) == default { " (default)" } else { "" })
        };
        let account = marked(&own.account, policy.default_account.as_ref());
        let place =
            if own.partition.is_empty() { String::new() } else { format!(" in {}", own.partition) };
        let qoses = text::list(own.qoses.iter().map(|name| marked(name, Some(&own.default_qos))));
        lines.insert(("accounts", format!("{account}{place}, with the QOS {qoses}")));
    }
    let account = policy.default_account.as_deref().unwrap_or_default();
    let enforced = || policy.associations.iter().filter(|_| policy.enforces_limits);
    let own = enforced().map(|own| policy.limits_of(own));
    let qoses =
        enforced().flat_map(|own| &own.qoses).map(|name| policy.limits_of_qos(name, account));
    for limits in own.chain(qoses) {
        for alike in limits.chunk_by(|one, next| one.holder == next.holder) {
            lines.insert(("limits", format!("{} allows {}", alike[0].holder, describe(alike))));
        }
    }
    for partition in facts.catalog.partitions.iter().filter(|own| own.is_listed()) {
        let (name, scope) = (&partition.name, settings.resolve(&facts.name, Some(&partition.name)));
        let limits = partition.qos.iter().filter(|_| policy.enforces_limits);
        let limits: Vec<_> = limits.flat_map(|qos| policy.limits_of_qos(qos, account)).collect();
        let words = facts.closed(partition, &scope);
        let words = words.or((!limits.is_empty()).then(|| format!("allows {}", describe(&limits))));
        lines.extend(words.map(|words| ("limits", format!("the partition {name} {words}"))));
    }
    if policy.enforces_limits && policy.associations.is_empty() {
        let words = "the site enforces limits, and `sacctmgr` does not show yours; a job that can never start is found out once it is queued";
        lines.insert(("limits", words.into()));
    }
    lines.into_iter().map(|(check, words)| Finding::ok(check, words)).collect()
}

fn describe(limits: &[Limit]) -> String {
    text::list(limits.iter().map(|limit| match (limit.used, limit.rule) {
        (0, _) => limit.to_string(),
        (used, Rule::Budget) => format!("{limit} ({} spent)", limit.figure(used)),
        (used, _) => format!("{limit} ({} in use)", limit.figure(used)),
    }))
}
