//! Chooses where a task could run and what to ask Slurm for. It only advises: sbatch decides.

mod access;
mod candidate;
mod fit;
mod limits;
mod misfit;
mod placement;
mod size;
mod start;

use std::collections::HashMap;

pub use limits::{Demand, usable_gpus};
pub use misfit::{Misfit, nothing_fits};
pub use placement::{PlacedGpu, Placement};
pub use start::Start;

use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::catalog::Catalog;
use crate::model::settings::{Runtime, Scope, Settings};
use crate::model::slurm::TimeLimit;
use crate::model::slurm::partition::{Maintenance, Partition};
use crate::model::slurm::policy::Policy;
use crate::model::task::{Machine, Resources, Task, Tools};

/// When partitions' time limits are compared, no limit counts as this.
const AMPLE_TIME: TimeLimit = TimeLimit(4 * 86400);
/// A partition that allows no more is for trying things out.
const HOUR: TimeLimit = TimeLimit(3600);

/// What planning knows of one site.
#[derive(Default)]
pub struct SiteFacts {
    pub name: String,
    /// Hidden partitions are in it too.
    pub catalog: Catalog,
    pub policy: Policy,
    pub maintenance: Vec<Maintenance>,
    /// The container runtimes that the login node has, best first.
    pub runtimes: Vec<Runtime>,
    pub tools: Tools,
    /// 0 where job arrays are off.
    pub longest_array: u32,
    /// The variables of a login shell there.
    pub environment: HashMap<String, String>,
    /// The site's own clock.
    pub now: i64,
}

impl SiteFacts {
    /// Fills `$VAR` in a configured path from the site's login environment.
    pub fn expand(&self, path: &str) -> Result<String> {
        let mut unset = false;
        let expanded = text::substitute(path, text::MAX_PATH_BYTES, |name, _| {
            unset |= !self.environment.contains_key(name);
            self.environment.get(name).cloned()
        });
        let expanded = expanded
            .ok_or_else(|| Error::new("a path in the settings passes the limit of 16 KiB"))?;
        if unset || !expanded.starts_with('/') {
            return Err(Error::new(format!("{path} is not an absolute path on {}", self.name))
                .hint("each $VARIABLE in it must be set in a login shell there"));
        }
        Ok(expanded.trim_end_matches('/').into())
    }

    /// What would run this image. The setting is believed, since compute nodes may have more.
    pub fn runtime(&self, image: &str, scope: &Scope) -> Option<Runtime> {
        let set = scope.container_runtime.flatten();
        let mut choices = if set.is_some() { set.as_slice() } else { &self.runtimes }.iter();
        choices.find(|runtime| **runtime == Runtime::Apptainer || !image.ends_with(".sif")).copied()
    }

    /// The shared directory that holds Towline's own.
    pub fn base(&self, scope: &Scope) -> Result<String> {
        self.base_below(scope.workdir.as_deref(), scope)
    }

    /// The directory of the site's named stores.
    pub fn stores(&self, scope: &Scope) -> Result<String> {
        Ok(format!("{}/.towline/stores", self.base_below(scope.site_workdir.as_deref(), scope)?))
    }

    fn base_below(&self, workdir: Option<&str>, scope: &Scope) -> Result<String> {
        let shared = self.expand(workdir.unwrap_or("$HOME"))?;
        // Clusters that share it must not take each other's work for ended.
        Ok(scope
            .cluster
            .as_ref()
            .map_or(shared.clone(), |name| format!("{shared}/.towline-{name}")))
    }

    /// Where the scripts of a task with that image run.
    pub fn machine<'a>(&'a self, image: Option<&'a str>, scope: &Scope) -> Machine<'a> {
        match image {
            Some(image) => Machine::Image(image),
            // No site has answered.
            None if self.environment.is_empty() => Machine::Unknown,
            None => Machine::Host {
                site: &self.name,
                tools: &self.tools,
                has_runtime: self.runtime("", scope).is_some(),
            },
        }
    }

    /// The first maintenance that a job of this length would run into if it started now.
    pub fn maintenance_within(&self, time: Option<TimeLimit>) -> Option<&Maintenance> {
        let ends_at = self.now + time.map_or(i64::from(u32::MAX), |limit| limit.0.into());
        let crossed =
            self.maintenance.iter().filter(|own| (self.now..ends_at).contains(&own.starts_at));
        crossed.min_by_key(|window| window.starts_at)
    }

    /// Towline's own directory on the site.
    pub fn root(&self, scope: &Scope) -> Result<String> {
        Ok(format!("{}/.towline", self.base(scope)?))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Readiness {
    Now,
    Queue,
    /// Too few of its nodes work, or none can be seen.
    Doubtful,
}

#[derive(Debug, Clone)]
pub struct Candidate {
    pub placement: Placement,
    pub scope: Scope,
    pub readiness: Readiness,
    /// The alternative's position, where the task's order is a preference; otherwise 0.
    pub preference: usize,
    pub notices: Vec<String>,
    /// The alternative that it serves.
    pub wanted: Resources,
    pub room: Room,
    /// Running jobs fill a limit of its account or QOS.
    pub is_at_limit: bool,
    /// Nobody named its partition, whose rules could not be held against the user's own.
    pub is_last_resort: bool,
    /// Orders the candidates of one site: closest GPU name, default partition, no idle GPUs.
    closeness: (u8, bool, bool),
}

impl Candidate {
    /// One that Towline has not sized.
    pub fn as_given(placement: Placement, scope: Scope) -> Self {
        Self {
            placement,
            scope,
            readiness: Readiness::Queue,
            preference: 0,
            notices: Vec::new(),
            wanted: Resources::default(),
            room: Room::default(),
            is_at_limit: false,
            is_last_resort: false,
            closeness: Default::default(),
        }
    }
}

/// How many such jobs a partition could run at once.
#[derive(Debug, Clone, Copy, Default)]
pub struct Room {
    pub free: u32,
    pub total: u32,
}

#[derive(Default)]
pub struct Plan {
    pub candidates: Vec<Candidate>,
    pub misfits: Vec<Misfit>,
    /// Those that fit the nodes, and that the rules for the account or QOS keep from starting.
    pub barred: Vec<(Candidate, Misfit)>,
}

impl Plan {
    /// Joins the plans of several sites, best candidate first. Earlier sites win ties.
    pub fn merge(plans: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for plan in plans {
            all.candidates.extend(plan.candidates);
            all.misfits.extend(plan.misfits);
            all.barred.extend(plan.barred);
        }
        all.candidates.sort_by_key(|own| (own.is_last_resort, own.readiness, own.preference));
        all
    }
}

pub fn plan(task: &Task, settings: &Settings, site: &SiteFacts) -> Plan {
    let scope = settings.resolve(&site.name, None);
    let offers = site.catalog.offers(&scope);
    let mut plan = Plan::default();
    for (index, resources) in task.alternatives.iter().enumerate() {
        if resources.site.as_ref().is_some_and(|name| *name != site.name) {
            continue;
        }
        let partitions = check_container(resources, &scope, site)
            .and_then(|()| partitions(resources, &scope, site));
        let Ok(partitions) = partitions.map_err(|misfit| plan.misfits.push(misfit)) else {
            continue;
        };
        let mut fitting = Vec::new();
        for partition in partitions {
            let scope = settings.resolve(&site.name, Some(&partition.name));
            let terms = site.terms(partition, &scope);
            let request =
                fit::Request { task, resources, site, partition, scope: &scope, terms: &terms };
            match request.fit(&offers) {
                Ok(mut found) => {
                    found.preference = if task.ordered { index } else { 0 };
                    match request.apply_limits(&mut found) {
                        Some(misfit) => plan.barred.push((found, misfit)),
                        None => fitting.push((found, request.is_usual())),
                    }
                }
                Err(misfit) => plan.misfits.push(misfit),
            }
        }
        plan.add_unless_brief(fitting, usual_time(settings, site));
    }
    plan.candidates.sort_by_key(|candidate| candidate.closeness);
    plan.barred.sort_by_key(|(candidate, _)| candidate.closeness);
    plan
}

/// The time that a small job would get in the default partition.
fn usual_time(settings: &Settings, site: &SiteFacts) -> TimeLimit {
    let longest = |partition: &Partition| {
        site.longest_time(partition, &settings.resolve(&site.name, Some(&partition.name)))
    };
    let default = site.catalog.partitions.iter().find(|partition| partition.default);
    default.and_then(longest).map_or(AMPLE_TIME, |most| most.min(AMPLE_TIME))
}

impl Plan {
    /// Keeps work of unknown length out of a partition that allows under half the `usual` time,
    /// unless it is more than a trial's and the site has none that is much longer. Each candidate comes with whether its
    /// partition is the default or was named.
    fn add_unless_brief(&mut self, fitting: Vec<(Candidate, bool)>, usual: TimeLimit) {
        let time = |candidate: &Candidate| candidate.placement.time.unwrap_or(AMPLE_TIME);
        let longest = fitting.iter().map(|(candidate, _)| time(candidate)).max().unwrap_or(usual);
        for (mut candidate, is_usual) in fitting {
            let own = time(&candidate);
            let is_brief = |other: TimeLimit| own.0 < other.0 / 2;
            if is_usual || candidate.scope.time.is_some() || !is_brief(usual) {
                self.candidates.push(candidate);
            } else if is_brief(longest) || own <= HOUR {
                let why = format!("allows only {own}, and no --time was given");
                let misfit = Misfit::new(&candidate.placement.place(), why);
                self.misfits.push(misfit.perhaps(format!("if that is enough, pass --time {own}")));
            } else {
                candidate.notices.push(format!(
                    "{} allows only {own}, far less than the default partition",
                    candidate.placement.place()
                ));
                self.candidates.push(candidate);
            }
        }
    }

    /// Why there is no candidate, or why each of the others is out.
    pub fn reasons(self) -> Vec<Misfit> {
        self.barred.into_iter().map(|(_, misfit)| misfit).chain(self.misfits).collect()
    }
}

/// The task's first alternative as it stands, for when no site can be asked.
pub fn without_site(task: &Task, settings: &Settings) -> Candidate {
    let resources = &task.alternatives[0];
    let name = resources.site.clone().unwrap_or_default();
    let partition = Partition {
        name: named_partition(resources, &settings.resolve(&name, None)).unwrap_or_default(),
        tracks_memory: true,
        ..Partition::default()
    };
    let scope = settings.resolve(&name, Some(&partition.name));
    let runtimes = vec![Runtime::Pyxis, Runtime::Apptainer];
    let (site, terms) =
        (&SiteFacts { name, runtimes, ..SiteFacts::default() }, &Default::default());
    let request =
        fit::Request { task, resources, site, partition: &partition, scope: &scope, terms };
    let mut candidate = request.unseen();
    request.apply_limits(&mut candidate);
    candidate
}

fn check_container(resources: &Resources, scope: &Scope, site: &SiteFacts) -> Result<(), Misfit> {
    let misfit = |why: &str| Misfit::new(&site.name, why);
    let Some(images) = &resources.image else { return Ok(()) };
    let image = images.container(&site.name).ok_or_else(|| misfit("has no entry in image_id"))?;
    match site.runtime(image, scope) {
        Some(_) => Ok(()),
        None if image.ends_with(".sif") => Err(misfit("has no Apptainer to run a .sif file")
            .or("name the image in a registry, or a .sqsh file")),
        None => Err(misfit("has no Pyxis or Apptainer to run containers").or(
            "if Apptainer is a module there, load it in your profile; to run on the host instead, pass --image-id none",
        )),
    }
}

fn named_partition(resources: &Resources, scope: &Scope) -> Option<String> {
    let for_cpus = scope.cpu_partition.as_ref().filter(|_| resources.gpu.is_none());
    resources.partition.as_ref().or(for_cpus).or(scope.partition.as_ref()).cloned()
}

fn partitions<'a>(
    resources: &Resources,
    scope: &Scope,
    site: &'a SiteFacts,
) -> Result<Vec<&'a Partition>, Misfit> {
    let all = &site.catalog.partitions;
    let mapped = resources.gpu.as_ref().and_then(|gpu| {
        let mut map = scope.gpu_partition_map.iter();
        map.find(|(name, _)| name.eq_ignore_ascii_case(&gpu.name)).map(|(_, names)| names.clone())
    });
    let stated = resources.partition.clone().map(|name| vec![name]);
    let Some(names) =
        stated.or(mapped).or(named_partition(resources, scope).map(|name| vec![name]))
    else {
        // On a site that is scaled to zero, sinfo shows nothing.
        let visible = |p: &&Partition| {
            p.is_listed()
                && (site.catalog.nodes.is_empty()
                    || site.catalog.nodes_in(&p.name).next().is_some())
        };
        let found: Vec<_> = all.iter().filter(visible).collect();
        return if found.is_empty() {
            Err(Misfit::new(&site.name, "has no partition open to you"))
        } else {
            Ok(found)
        };
    };
    let find = |name: &String| {
        all.iter().find(|partition| partition.name == *name).ok_or_else(|| {
            let known = text::list(all.iter().map(|partition| &partition.name));
            Misfit::new(&site.name, format!("has no partition `{name}`; it has {known}"))
                .or("name one of those, or leave the partition out")
        })
    };
    names.iter().map(find).collect()
}

#[cfg(test)]
mod tests;
