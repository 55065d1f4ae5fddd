//! What is in use under each limit, from `scontrol show assoc_mgr`.

use std::collections::{BTreeMap, HashMap};

use super::TimeLimit;
use super::limit::{Holder, JOBS, Limit, Rule, amount};

/// A record, a rule and a resource; and for `Rule::PerAccount` the account.
type Key = (Holder, Rule, String, String);

#[derive(Debug, Clone, Default)]
pub struct Usage(HashMap<Key, u64>);

impl Usage {
    /// A record begins at the left margin. A QOS lists accounts and users, each under a heading of
    /// one word.
    pub fn parse(text: &str, uid: &str) -> Self {
        let (mut all, mut holder, mut heading) = (HashMap::new(), None, "");
        for line in text.lines() {
            if !line.starts_with(' ') {
                holder = record(line);
            } else if !line.contains('=') {
                heading = line.trim();
            }
            let Some(holder) = &holder else { continue };
            let is_own = heading == uid || heading.ends_with(&format!("({uid})"));
            for (name, values) in line.split_whitespace().filter_map(|word| word.split_once('=')) {
                let (rule, account) = match name {
                    "GrpJobs" | "GrpTRES" => (Rule::PerGroup, ""),
                    "GrpWall" | "GrpTRESMins" => (Rule::Budget, ""),
                    "GrpTRESRunMins" => (Rule::RunningMinutes, ""),
                    "MaxJobs" => (Rule::PerUser, ""),
                    "MaxJobsPU" | "MaxTRESPU" if is_own => (Rule::PerUser, ""),
                    "MaxJobsPA" | "MaxTRESPA" => (Rule::PerAccount, heading),
                    _ => continue,
                };
                // Each is `LIMIT(USED)`, after `RESOURCE=` in a list.
                all.extend(values.split(',').filter_map(|item| {
                    let (resource, value) = item.split_once('=').unwrap_or((JOBS, item));
                    let used = amount(value.split_once('(')?.1.strip_suffix(')')?)?;
                    Some(((holder.clone(), rule, resource.into(), account.into()), used))
                }));
            }
        }
        Self(all)
    }

    pub fn of(&self, limit: &Limit, account: &str) -> u64 {
        let account = if limit.rule == Rule::PerAccount { account } else { "" };
        let key = (limit.holder.clone(), limit.rule, limit.resource.clone(), account.into());
        self.0.get(&key).copied().unwrap_or(0)
    }
}

/// The time limit of each QOS that has one.
pub fn qos_times(text: &str) -> BTreeMap<String, TimeLimit> {
    let (mut times, mut holder) = (BTreeMap::new(), None);
    for line in text.lines() {
        if !line.starts_with(' ') {
            holder = record(line);
        }
        let minutes = line.trim().strip_prefix("MaxWallPJ=").and_then(|value| value.parse().ok());
        if let (Some(Holder::Qos(name)), Some(minutes)) = (&holder, minutes) {
            times.insert(name.clone(), TimeLimit::minutes(minutes));
        }
    }
    times
}

fn record(line: &str) -> Option<Holder> {
    let fields = super::fields(line);
    if let Some(qos) = fields.get("QOS") {
        return Some(Holder::Qos(qos.split('(').next()?.into()));
    }
    let account = fields.get("Account")?.to_string();
    Some(match fields.get("UserName")?.is_empty() {
        true => Holder::Account(account),
        false => Holder::User { account, partition: fields.get("Partition")?.to_string() },
    })
}
