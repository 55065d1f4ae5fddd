//! A valid task may still ask for what Slurm cannot give. This finds out before anything is queued.

use super::{Destination, Resources, Selection, Source, Task};
use crate::base::error::{Error, Result};
use crate::base::text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Launch,
    Managed,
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
    pub fn prepare(&mut self, purpose: Purpose) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        if purpose == Purpose::Exec {
            if self.setup.take().is_some() | !std::mem::take(&mut self.mounts).is_empty() {
                notices.push(
                    "exec skips `setup` and `file_mounts`; `tow launch -c NAME` applies them"
                        .into(),
                );
            }
            self.volumes.clear();
        }
        let any = |has: fn(&Resources) -> bool| self.alternatives.iter().any(has);
        if purpose == Purpose::Launch && any(|r| r.recovery.is_some()) {
            notices.push("job_recovery is for `tow jobs launch`, and is ignored".into());
        } else if purpose == Purpose::Managed && any(|r| !r.ports.is_empty()) {
            notices.push("a managed job's ports are not forwarded".into());
        }
        let mut obstacles = self.obstacles();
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
        Ok(notices)
    }

    /// What `launch` would refuse, for `validate` to mention.
    pub fn refusals(&self) -> impl Iterator<Item = String> {
        self.obstacles()
            .into_iter()
            .map(|o| format!("launch would refuse this: {}: {}", o.what, o.instead))
    }

    fn obstacles(&self) -> Vec<Obstacle> {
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
        for mount in &self.mounts {
            let at = &mount.destination;
            match (&mount.source, Destination::parse(at)) {
                (Source::Mounted(mode), _) => found.push(obstacle(
                    format!("file_mounts {at} is a bucket in mode {mode}, which Towline cannot mount"),
                    "to read it, write `mode: COPY`; keep outputs in the workdir, and upload them at the end of `run`",
                )),
                (Source::NewBucket, _) => found.push(obstacle(
                    format!("file_mounts {at} has no source"),
                    "give the bucket's URL or a local path as `source`",
                )),
                (_, Err(why)) => found.push(obstacle(format!("file_mounts {at} cannot be written"), why)),
                (_, Ok(Destination::Workdir(path))) if path.is_empty() && self.workdir.is_some() => {
                    found.push(obstacle(format!("file_mounts {at} is where `workdir` goes"), "name a path below it"));
                }
                _ => {}
            }
        }
        for volume in &self.volumes {
            let at = &volume.path;
            if volume.host.is_none() {
                found.push(obstacle(
                    format!("volumes {at} is a cloud's volume, which Slurm does not have"),
                    "mount a directory of the cluster instead: {host_path: /shared/data, mode: rw}",
                ));
            } else if self.alternatives.iter().any(|resources| resources.image.is_none()) {
                found.push(obstacle(
                    format!("volumes {at} needs a container"),
                    "set resources.image_id, or use the host path as it is",
                ));
            }
        }
        found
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
            format!(
                "image_id {id} is an unfilled placeholder (variables are not substituted there)"
            ),
            "name the image, or pass --image-id",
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
