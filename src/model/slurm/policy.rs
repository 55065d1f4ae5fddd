//! The user's accounts and QOSes, from `sacctmgr`, and which of their limits hold for a job.

use std::collections::{BTreeMap, BTreeSet};

use super::TimeLimit;
use super::limit::{Holder, JOBS, Limit, Rule};
use super::partition::{Partition, config};
use super::usage::Usage;

const ASSOCIATION_LIMITS: [(&str, Rule); 11] = [
    ("MaxWall", Rule::MinutesPerJob),
    ("MaxTRES", Rule::PerJob),
    ("MaxTRESPerNode", Rule::PerNode),
    ("MaxTRESMins", Rule::MinutesPerJob),
    ("MaxJobs", Rule::PerUser),
    ("MaxSubmitJobs", Rule::Submitted),
    ("GrpJobs", Rule::PerGroup),
    ("GrpTRES", Rule::PerGroup),
    ("GrpTRESRunMins", Rule::RunningMinutes),
    ("GrpTRESMins", Rule::Budget),
    ("GrpWall", Rule::Budget),
];

/// A QOS has an association's columns, and then these.
const QOS_LIMITS: [(&str, Rule); 4] = [
    ("MaxTRESPU", Rule::PerUser),
    ("MaxTRESPA", Rule::PerAccount),
    ("MaxJobsPA", Rule::PerAccount),
    ("MinTRES", Rule::Minimum),
];

pub fn association_format() -> String {
    let limits = ASSOCIATION_LIMITS.map(|(column, _)| column).join(",");
    format!("Account,User,Partition,ParentName,QOS,DefaultQOS,{limits}")
}

pub fn qos_format() -> String {
    let limits = ASSOCIATION_LIMITS.iter().chain(&QOS_LIMITS).map(|(column, _)| *column);
    format!("Name,Flags,LimitFactor,{}", limits.collect::<Vec<_>>().join(","))
}

#[derive(Debug, Clone, Default)]
pub struct Policy {
    pub enforces_limits: bool,
    /// A job needs an association.
    enforces_accounts: bool,
    /// A job starts only if its budget lasts for its whole time limit.
    pub checks_budget_ahead: bool,
    /// A plugin may change a job's account, QOS or partition as it is submitted.
    pub has_filter: bool,
    /// From Slurm 23.02, a partition's rule on an account covers those below it.
    rules_cover_subaccounts: bool,
    pub default_account: Option<String>,
    /// Empty where the site keeps no accounts, or hides them.
    pub associations: Vec<Association>,
    /// Each account's parent and limits.
    accounts: BTreeMap<String, (String, Vec<Limit>)>,
    qoses: BTreeMap<String, Qos>,
    pub usage: Usage,
    /// Each QOS's time limit as the controller shows it, where the database shows nothing.
    pub known_times: BTreeMap<String, TimeLimit>,
}

#[derive(Debug, Clone)]
pub struct Association {
    pub account: String,
    /// Empty if it is for all.
    pub partition: String,
    pub qoses: Vec<String>,
    pub default_qos: String,
    limits: Vec<Limit>,
}

#[derive(Debug, Clone, Default)]
struct Qos {
    flags: Vec<String>,
    /// Multiplies an association's limits on resources.
    limit_factor: Option<f64>,
    limits: Vec<Limit>,
}

/// What a job in one partition runs under.
#[derive(Debug, Clone, Default)]
pub struct Terms {
    /// `None` if the site's default is not known.
    pub account: Option<String>,
    pub qos: Option<String>,
    pub limits: Vec<Limit>,
    /// The names under which a partition's rules may list the account.
    pub lineage: Vec<String>,
    /// The user has the account only for other partitions.
    pub lacks_association: bool,
    /// Whether the site may have rules for this job that could not be read.
    pub is_hidden: bool,
    qos_flags: Vec<String>,
}

impl Terms {
    pub fn qos_has(&self, flag: &str) -> bool {
        self.qos_flags.iter().any(|own| own == flag)
    }
}

impl Policy {
    /// What `scontrol show config` tells.
    pub fn of_config(text: &str) -> Self {
        let config = config(text);
        let get = |key| config.get(key).copied().unwrap_or_default();
        let enforced: Vec<_> = get("AccountingStorageEnforce").split(',').collect();
        Self {
            enforces_limits: enforced.contains(&"limits") || enforced.contains(&"safe"),
            enforces_accounts: enforced.contains(&"associations"),
            checks_budget_ahead: enforced.contains(&"safe"),
            has_filter: ["JobSubmitPlugins", "CliFilterPlugins"]
                .iter()
                .any(|key| !matches!(get(key), "" | "(null)")),
            rules_cover_subaccounts: super::version(get("SLURM_VERSION")) >= Some((23, 2)),
            ..Self::default()
        }
    }

    /// Takes in sacctmgr's rows, in the two formats above.
    pub fn read(&mut self, default_account: &str, associations: &str, qoses: &str) {
        let limits = |holder: Holder, columns: &[&str]| {
            let rules = ASSOCIATION_LIMITS.iter().chain(&QOS_LIMITS).zip(columns);
            rules.flat_map(|((_, rule), text)| Limit::read(&holder, *rule, text)).collect()
        };
        let words = |list: &str| list.split_terminator(',').map(String::from).collect::<Vec<_>>();
        self.default_account =
            default_account.lines().find(|line| !line.is_empty()).map(Into::into);
        for line in associations.lines() {
            let row: Vec<&str> = line.split('|').collect();
            let [account, user, partition, parent, qoses, default_qos, ref columns @ ..] = row[..]
            else {
                continue;
            };
            let (account, partition, qoses) =
                (account.to_string(), partition.to_string(), words(qoses));
            if user.is_empty() {
                let own = limits(Holder::Account(account.clone()), columns);
                self.accounts.insert(account, (parent.into(), own));
                continue;
            }
            let holder = Holder::User { account: account.clone(), partition: partition.clone() };
            let default_qos = match (default_qos, &qoses[..]) {
                ("", [only]) => only,
                ("", _) => "normal",
                (stated, _) => stated,
            };
            self.associations.push(Association {
                default_qos: default_qos.into(),
                limits: limits(holder, columns),
                account,
                partition,
                qoses,
            });
        }
        let own: Vec<_> =
            self.associations.iter().flat_map(|own| self.lineage(&own.account)).collect();
        self.accounts.retain(|name, _| own.contains(name));
        for line in qoses.lines() {
            let row: Vec<&str> = line.split('|').collect();
            let [name, flags, factor, ref columns @ ..] = row[..] else { continue };
            let mut qos = Qos {
                flags: words(flags),
                limit_factor: factor.parse().ok().filter(|factor| *factor > 0.0),
                limits: limits(Holder::Qos(name.into()), columns),
            };
            // These are percentages of the cluster, and are left to Slurm.
            if qos.flags.iter().any(|flag| flag == "Relative") {
                qos.limits.retain(|limit| limit.resource == JOBS);
            }
            self.qoses.insert(name.into(), qos);
        }
    }

    /// The account and those above it.
    fn lineage(&self, account: &str) -> Vec<String> {
        let parent = |name: &String| {
            self.accounts.get(name).map(|(parent, _)| parent.clone()).filter(|own| !own.is_empty())
        };
        std::iter::successors(Some(account.to_string()), parent).take(100).collect()
    }

    /// The association's own limits, and those that the accounts above it set on their sums.
    pub fn limits_of(&self, association: &Association) -> Vec<Limit> {
        let above = self.lineage(&association.account);
        let above = above.iter().filter_map(|name| self.accounts.get(name)).flat_map(|own| &own.1);
        let summed = |limit: &&Limit| {
            matches!(limit.rule, Rule::PerGroup | Rule::RunningMinutes | Rule::Budget)
        };
        let all = association.limits.iter().chain(above.filter(summed));
        all.map(|limit| self.with_usage(limit, &association.account)).collect()
    }

    pub fn limits_of_qos(&self, name: &str, account: &str) -> Vec<Limit> {
        let all = self.qoses.get(name).into_iter().flat_map(|qos| &qos.limits);
        all.map(|limit| self.with_usage(limit, account)).collect()
    }

    fn with_usage(&self, limit: &Limit, account: &str) -> Limit {
        Limit { used: self.usage.of(limit, account), ..limit.clone() }
    }

    /// The accounts and the QOSes whose usage bears on this user's jobs, if any does.
    pub fn metered(&self, partitions: &[Partition]) -> Option<[BTreeSet<String>; 2]> {
        let own = || self.associations.iter().filter(|_| self.enforces_limits);
        let qoses = own().flat_map(|own| {
            own.qoses.iter().chain(partitions.iter().filter_map(|partition| partition.qos.as_ref()))
        });
        let qoses: BTreeSet<String> = qoses.cloned().collect();
        let mut limits = own()
            .flat_map(|own| self.limits_of(own))
            .chain(qoses.iter().flat_map(|name| self.limits_of_qos(name, "")));
        let is_metered = limits.any(|limit| limit.rule.needs_usage());
        is_metered
            .then(|| [own().flat_map(|own| self.lineage(&own.account)).collect(), qoses.clone()])
    }

    /// `account` and `qos` are what the job states.
    pub fn terms(&self, partition: &Partition, account: Option<&str>, qos: Option<&str>) -> Terms {
        let account = account.map(str::to_lowercase).or(self.default_account.clone());
        let name = account.as_deref().unwrap_or_default();
        let own = || self.associations.iter().filter(|own| own.account == name);
        let association = own()
            .find(|own| own.partition == partition.name)
            .or_else(|| own().find(|own| own.partition.is_empty()));
        let qos = qos.map(str::to_lowercase).or(association.map(|own| own.default_qos.clone()));
        let record = qos.as_ref().and_then(|name| self.qoses.get(name));
        let mut terms = Terms {
            lineage: match self.rules_cover_subaccounts {
                true => account.iter().flat_map(|name| self.lineage(name)).collect(),
                false => account.iter().cloned().collect(),
            },
            lacks_association: self.enforces_accounts && association.is_none() && own().count() > 0,
            is_hidden: self.enforces_accounts && self.associations.is_empty(),
            qos_flags: record.map(|record| record.flags.clone()).unwrap_or_default(),
            ..Terms::default()
        };
        // Of two limits of one kind, the first stands in place of the second, even if it is wider.
        let mut order = [partition.qos.as_ref(), qos.as_ref()];
        if terms.qos_has("OverPartQOS") {
            order.reverse();
        }
        let mut layers: Vec<_> =
            order.into_iter().flatten().map(|qos| self.limits_of_qos(qos, name)).collect();
        layers.extend(association.map(|own| {
            let factor = record.and_then(|record| record.limit_factor).unwrap_or(1.0);
            let mut limits = self.limits_of(own);
            for limit in limits.iter_mut().filter(|own| own.resource != JOBS) {
                if !limit.rule.counts_minutes() {
                    limit.value = (limit.value as f64 * factor) as u64;
                }
            }
            limits
        }));
        for mut layer in layers.into_iter().filter(|_| self.enforces_limits) {
            layer.retain(|later| {
                terms
                    .limits
                    .iter()
                    .all(|own| (own.rule, &own.resource) != (later.rule, &later.resource))
            });
            terms.limits.extend(layer);
        }
        // Such a QOS weighs minutes by a factor of its own, which is left to Slurm.
        if terms.qos_has("UsageFactorSafe") {
            terms.limits.retain(|limit| !limit.rule.counts_minutes());
        }
        Terms { account, qos, ..terms }
    }
}
