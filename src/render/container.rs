//! A task's image and mounts, as Pyxis spells them.

use crate::config::settings::Scope;
use crate::error::{Error, Result};
use crate::plan::Placement;
use crate::task::Task;

pub struct Container {
    pub(super) image: String,
    /// Each with a leading comma, to follow the mounts that every container gets.
    pub(super) mounts: String,
}

/// `expand` fills in the site's variables; `always` are the paths that every container mounts.
pub fn container(
    task: &Task,
    placement: &Placement,
    scope: &Scope,
    always: &[&str],
    expand: impl Fn(&str) -> Result<String>,
) -> Result<Option<Container>> {
    let Some(image) = &placement.image else { return Ok(None) };
    always.iter().try_for_each(|path| mountable(path).map(drop))?;
    let mut all = scope.container_mounts.clone();
    all.extend(
        task.volumes.iter().filter_map(|volume| Some((volume.path.clone(), volume.host.clone()?))),
    );
    let mut mounts = String::new();
    for (inside, host) in all {
        let (from, to) = (expand(&host.host_path)?, expand(&inside)?);
        mounts += &format!(
            ",{}:{}{}",
            mountable(&from)?,
            mountable(&to)?,
            if host.writable { "" } else { ":ro" }
        );
    }
    let image = match image.strip_prefix("~/") {
        Some(below) => expand(&format!("$HOME/{below}"))?,
        None => reference(image)?,
    };
    Ok(Some(Container { image, mounts }))
}

fn mountable(path: &str) -> Result<&str> {
    if path.contains(|c: char| c.is_whitespace() || ",:\\#".contains(c)) {
        return Err(Error::new(format!("Pyxis cannot mount `{path}`"))
            .hint("use a path without spaces, commas, colons, # or \\; the setting `workdir` moves Towline's own"));
    }
    Ok(path)
}

/// enroot wants `#` between a registry and the image's path.
pub fn reference(image: &str) -> Result<String> {
    if image.ends_with(".sqsh") && !image.starts_with('/') {
        return Err(Error::new(format!(
            "the image {image} is a file, but its path is not absolute"
        ))
        .hint("give its full path on the cluster"));
    }
    Ok(match image.split_once('/') {
        _ if image.contains('#') => image.into(),
        Some(("docker.io", path)) => path.into(),
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => {
            format!("{host}#{path}")
        }
        _ => image.into(),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn references_are_rewritten_once() {
        for (image, expected) in [
            ("ubuntu:22.04", "ubuntu:22.04"),
            ("docker.io/pytorch/pytorch", "pytorch/pytorch"),
            ("nvcr.io/nvidia/pytorch:24.12-py3", "nvcr.io#nvidia/pytorch:24.12-py3"),
            ("host:5000/a/b", "host:5000#a/b"),
            ("nvcr.io#nvidia/pytorch", "nvcr.io#nvidia/pytorch"),
            ("/shared/a.b/image.sqsh", "/shared/a.b/image.sqsh"),
        ] {
            assert_eq!(super::reference(image).unwrap(), expected);
        }
    }
}
