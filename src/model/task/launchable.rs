//! A valid task may still ask for what Slurm cannot give. This finds out before anything is queued.

use super::{Destination, Image, Mode, Resources, Selection, Source, Task, is_store_name};
use crate::base::error::{Error, Result};
use crate::base::text;
use crate::model::settings::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Launch,
    Managed,
    /// The workers of a pool.
    Pool,
    /// A job on nodes that are already held. It has no setup and no mounts.
    Exec,
    /// A script for plain sbatch, which must hold no secret.
    Render,
}

/// Something that cannot work, and what to do instead.
struct Obstacle {
    what: String,
    instead: String,
}

fn obstacle(what: impl Into<String>, instead: impl Into<String>) -> Obstacle {
    Obstacle { what: what.into(), instead: instead.into() }
}

impl Task {
    /// Keeps what can run on Slurm, or says all that stands in the way. Returns the notices.
    pub fn prepare(&mut self, purpose: Purpose, settings: &Settings) -> Result<Vec<String>> {
        let mut notices = self.drop_unused(purpose);
        self.use_default_image(settings)?;
        if purpose != Purpose::Render && self.paths().any(|path| path.contains('$')) {
            self.variables.require_all()?;
        }
        let mut obstacles = self.obstacles(is_store_name);
        if obstacles.len() == 1 {
            let only = obstacles.remove(0);
            return Err(Error::new(only.what).hint(only.instead));
        } else if !obstacles.is_empty() {
            let lines = obstacles.iter().map(|o| format!("{}: {}", o.what, o.instead));
            return Err(Error::new("the task cannot run on Slurm as it is").details(lines));
        }
        if !self.per_host.is_empty() {
            let all =
                Selection { all: true, per_host: self.per_host.clone(), ..Selection::default() };
            self.processes = all.processes(self.nodes(), 0, &self.meshes)?;
        }
        notices.extend(self.script_notices());
        if purpose == Purpose::Render {
            self.variables.forget_secrets();
        }
        self.variables.require_all()?;
        if self.alternatives.iter().any(|resources| resources.image.is_some()) {
            super::Login::of(&self.variables)?;
        } else if self.pull {
            notices.push("--pull changes nothing, since the task has no image".into());
        }
        let passed_over = self.alternatives.iter().flat_map(not_for_slurm).map(|o| o.what);
        notices.extend(passed_over.map(|what| format!("an alternative is passed over: {what}")));
        self.alternatives.retain(|resources| not_for_slurm(resources).is_empty());
        self.hooks.extend(self.alternatives[0].hook.clone());
        Ok(notices)
    }

    /// Takes out what has no effect for this purpose, with a notice for each.
    fn drop_unused(&mut self, purpose: Purpose) -> Vec<String> {
        let mut notices = Vec::new();
        let mut tell = |holds: bool, words: &str| notices.extend(holds.then(|| words.into()));
        if purpose == Purpose::Exec {
            let had_files =
                self.setup.take().is_some() | !std::mem::take(&mut self.mounts).is_empty();
            tell(
                had_files,
                "exec skips `setup` and `file_mounts`; `tow launch -c NAME` applies them",
            );
            tell(
                !std::mem::take(&mut self.hooks).is_empty(),
                "exec skips hooks; `tow launch -c NAME` sets them",
            );
            self.volumes.clear();
        }
        if purpose != Purpose::Managed {
            tell(
                self.callback.take().is_some(),
                "event_callback is for `tow jobs launch`, and is ignored",
            );
            tell(
                self.start_within.take().is_some(),
                "`job` is for `tow jobs launch`, and is ignored",
            );
        }
        if purpose == Purpose::Pool {
            tell(self.run.take().is_some(), "`run` is ignored: a pool's jobs bring their own");
        } else {
            tell(self.pool.take().is_some(), "`pool` is for `tow jobs pool apply`, and is ignored");
        }
        let has_gpus =
            purpose == Purpose::Exec || self.alternatives.iter().any(|own| own.gpu.is_some());
        if self.run.is_none() {
            tell(
                self.policy.take().is_some(),
                "utilization_policy watches `run`, and is ignored without one; an allocation has `--wait-for gpus`",
            );
        }
        // A pool's or an allocation's GPUs may be the task's all the same.
        tell(
            self.policy.is_some() && !has_gpus,
            "utilization_policy watches GPUs, and the task names none",
        );
        let any = |has: fn(&Resources) -> bool| self.alternatives.iter().any(has);
        tell(
            purpose == Purpose::Launch && any(|r| r.recovery.is_some()),
            "job_recovery is for `tow jobs launch`, and is ignored",
        );
        let is_unused = |mount: &super::Mount| {
            mount.name.is_some()
                && mount.store().is_none()
                && (mount.url().is_some() || mount.mode == Mode::Copy)
        };
        tell(
            self.mounts.iter().any(is_unused),
            "a file mount's `name` is ignored beside a bucket's URL, or if it cannot be a store's",
        );
        notices
    }

    fn use_default_image(&mut self, settings: &Settings) -> Result<()> {
        let images = self.alternatives.iter_mut().filter_map(|own| own.image.as_mut());
        for image in images.filter(|image| image.is_default()) {
            image.fill_in(&Image::default_of(settings).ok_or_else(|| {
                Error::new("the task asks for the default image, and `default_image` is `none`")
                    .hint("name an image, there or with --image-id")
            })?);
        }
        Ok(())
    }

    /// What `launch` would refuse, for `validate` to mention.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        let mut filled = self.clone();
        let _ = filled.fill_in_paths();
        // A variable may yet get its value from a flag.
        filled
            .obstacles(|name| is_store_name(name) || name.contains('$'))
            .into_iter()
            .map(|o| format!("launch would refuse this: {}: {}", o.what, o.instead))
    }

    fn obstacles(&self, is_name: fn(&str) -> bool) -> Vec<Obstacle> {
        let mut found = Vec::new();
        if self.alternatives.iter().all(|resources| !not_for_slurm(resources).is_empty()) {
            found.extend(self.alternatives.iter().take(1).flat_map(not_for_slurm));
        }
        let meshed: u32 = self.meshes.values().sum();
        if meshed > self.nodes() {
            found.push(obstacle(
                format!("the meshes take {meshed} nodes, and the task has {}", self.nodes()),
                "leave `num_nodes` out, or raise it",
            ));
        }
        let name_form = "a name has letters, digits and - _ . and starts with a letter or digit; if it is a variable's value, set that with --env";
        for mount in &self.mounts {
            let (at, is_store) = (&mount.destination, mount.name.as_deref().is_some_and(is_name));
            let needs_store =
                mount.source == Source::None || (mount.mode != Mode::Copy && mount.url().is_none());
            let may_be_url = matches!(&mount.source, Source::One(source) if source.starts_with('$') && is_name(source));
            match (&mount.name, Destination::parse(at)) {
                (_, Err(why)) => {
                    found.push(obstacle(format!("file_mounts {at} cannot be written"), why))
                }
                (_, Ok(Destination::Workdir(path)))
                    if path.is_empty() && self.workdir.is_some() =>
                {
                    found.push(obstacle(
                        format!("file_mounts {at} is where `workdir` goes"),
                        "name a path below it",
                    ));
                }
                _ if is_store || !needs_store || may_be_url => {}
                (Some(name), _) => found.push(obstacle(
                    format!("file_mounts {at} names the store `{name}`"),
                    name_form,
                )),
                (None, _) => found.push(obstacle(
                    format!("file_mounts {at} has neither a `name` nor a bucket's URL as `source`"),
                    "give it one of them; to send local files only, write `mode: COPY`",
                )),
            }
        }
        for volume in self.volumes.iter().filter(|volume| volume.host.is_none()) {
            let at = &volume.path;
            if volume.sub_path.split('/').any(|part| part == "..") {
                found.push(obstacle(
                    format!("volumes {at} has a `sub_path` that leaves its store"),
                    "write it without `..`",
                ));
            } else if let Err(why) = Destination::parse(at) {
                found.push(obstacle(format!("volumes {at} cannot be mounted"), why));
            } else if let Some(name) = volume.name.as_ref().filter(|name| !is_name(name)) {
                found.push(obstacle(format!("volumes {at} names the store `{name}`"), name_form));
            }
        }
        found.extend(self.hidden_by_storage());
        found
    }

    /// A store or a bucket would hide what else is at its path, or have that written into it.
    fn hidden_by_storage(&self) -> impl Iterator<Item = Obstacle> {
        let paths = self
            .mounts
            .iter()
            .map(|own| &own.destination)
            .chain(self.volumes.iter().map(|own| &own.path));
        let mut taken: Vec<_> = paths.filter_map(|path| Destination::parse(path).ok()).collect();
        taken.push(Destination::Workdir(String::new()));
        let taken: Vec<_> = taken.iter().map(|path| path.in_container() + "/").collect();
        self.storage().into_iter().filter_map(move |mount| {
            let (at, path) = (&mount.destination, mount.destination.in_container() + "/");
            if path.contains(char::is_control) {
                return Some(obstacle(
                    format!("{at} cannot be mounted"),
                    "write its path on one line",
                ));
            }
            (taken.iter().filter(|other| other.starts_with(&path)).count() > 1).then(|| {
                obstacle(
                    format!("the mount at {at} would hide the workdir or another mount"),
                    "give it a path of its own, with nothing else below",
                )
            })
        })
    }
}

fn not_for_slurm(r: &Resources) -> Vec<Obstacle> {
    let mut theirs = Vec::new();
    let cloud = r.cloud.as_deref().filter(|cloud| *cloud != "slurm");
    theirs.extend(cloud.map(|cloud| format!("the cloud `{cloud}`")));
    theirs.extend(r.instance_type.iter().map(|name| format!("the instance type {name}")));
    theirs.extend(r.use_spot.then(|| "spot instances".into()));
    theirs.extend(r.local_disk.then(|| "a local disk".into()));
    let machine_image = r.image.as_ref().and_then(|image| image.machine_image());
    theirs.extend(
        machine_image
            .map(|id| format!("the machine image {id} (a container is written docker:IMAGE)")),
    );

    let mut found = Vec::new();
    if !theirs.is_empty() {
        found.push(obstacle(
            format!("the task asks for {}", text::list(theirs)),
            "pass --infra slurm (or slurm/SITE) to set that aside and run it on Slurm",
        ));
    }
    if let Some(id) = r.image.as_ref().and_then(|image| image.placeholder()) {
        found.push(obstacle(
            format!("image_id {id} is an unfilled placeholder"),
            "name the image, pass --image-id, or give its variable a value with --env",
        ));
    } else if let Some((what, instead)) = r.image.as_ref().and_then(|image| image.flaw()) {
        found.push(obstacle(what, instead));
    }
    if let Some(gpu) = r.gpu.as_ref().filter(|gpu| gpu.name.to_lowercase().starts_with("tpu")) {
        found.push(obstacle(
            format!("{gpu} is a TPU"),
            "choose a GPU from `tow gpus list`, and pass --gpus",
        ));
    }
    found
}
