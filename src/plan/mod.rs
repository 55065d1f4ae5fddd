//! Chooses where a task could run and what to ask Slurm for. It only advises: sbatch decides.

mod fit;
mod misfit;
mod placement;
mod size;
mod start;

use std::collections::HashMap;

pub use misfit::{Misfit, nothing_fits};
pub use placement::{PlacedGpu, Placement};
pub use start::Start;

use crate::catalog::Catalog;
use crate::config::settings::{Runtime, Scope, Settings};
use crate::error::{Error, Result};
use crate::slurm::partition::{Maintenance, Partition};
use crate::task::{Resources, Task};
use crate::text;

/// What planning knows of one site.
pub struct SiteFacts {
    pub name: String,
    pub catalog: Catalog,
    pub maintenance: Vec<Maintenance>,
    /// The container runtimes that the login node has, best first.
    pub runtimes: Vec<Runtime>,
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
        self.expand(scope.workdir.as_deref().unwrap_or("$HOME"))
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
    /// Orders the candidates of one site: closest GPU name, default partition, no idle GPUs.
    closeness: (u8, bool, bool),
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
}

impl Plan {
    /// Joins the plans of several sites, best candidate first. Earlier sites win ties.
    pub fn merge(plans: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for plan in plans {
            all.candidates.extend(plan.candidates);
            all.misfits.extend(plan.misfits);
        }
        all.candidates.sort_by_key(|candidate| (candidate.readiness, candidate.preference));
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
        for partition in partitions {
            let scope = settings.resolve(&site.name, Some(&partition.name));
            let request = fit::Request { task, resources, site, partition, scope: &scope };
            match request.fit(&offers) {
                Ok(found) => plan
                    .candidates
                    .push(Candidate { preference: if task.ordered { index } else { 0 }, ..found }),
                Err(misfit) => plan.misfits.push(misfit),
            }
        }
    }
    plan.candidates.sort_by_key(|candidate| candidate.closeness);
    plan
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
    let catalog = Catalog { nodes: Vec::new(), partitions: Vec::new() };
    let site = SiteFacts {
        name,
        catalog,
        maintenance: Vec::new(),
        runtimes: vec![Runtime::Pyxis, Runtime::Apptainer],
        longest_array: 0,
        environment: HashMap::new(),
        now: 0,
    };
    fit::Request { task, resources, site: &site, partition: &partition, scope: &scope }.unseen()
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
        // sinfo shows only what the user may use; on a site that is scaled to zero it shows nothing.
        let visible = |p: &&Partition| {
            site.catalog.nodes.is_empty() || site.catalog.nodes_in(&p.name).next().is_some()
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
