//! A task's image and mounts, as the container scripts take them.

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, Result};
use crate::base::shell;
use crate::base::shell::{assign, export};
use crate::model::plan::Placement;
use crate::model::settings::{ImageCache, Runtime, Scope};
use crate::model::task::{LOGIN_VARIABLES, Login, Reference, Storage, Task, is_image_file};

const TRY_APPTAINER: &str = r#"tool=$(command -v apptainer || echo singularity) box=$(mktemp -d)
$tool -s build --disable-cache --fix-perms --sandbox "$box/root" "$0" && $tool -s exec "$box/root" "$@"; rm -rf --one-file-system "$box""#;

pub struct Container {
    pub(super) runtime: Runtime,
    pub image: Image,
    /// The registry, and the account there.
    pub login: Option<Login>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// A path, or a name in the runtime's spelling.
    name: String,
    /// The start of its files in the cache, if it is kept there. A relative path is below the home.
    cached: Option<String>,
    /// A cached copy from this second or earlier will not do.
    pub pull_after: i64,
    /// The host that takes the task's password, if any does.
    registry: String,
    /// Each is `FROM:TO` or `FROM:TO:ro`.
    mounts: Vec<String>,
    /// The task's own, which enroot reads as it starts a container.
    driver_variables: Vec<(String, String)>,
}

/// `base` is the site's shared directory, or `None` for the home. `expand` fills in the site's
/// variables.
pub fn container(
    task: &Task,
    placement: &Placement,
    scope: &Scope,
    base: Option<&str>,
    expand: impl Fn(&str) -> Result<String>,
) -> Result<Option<Container>> {
    let Some(image) = &placement.image else { return Ok(None) };
    let runtime = placement.runtime.unwrap_or(Runtime::Pyxis);
    // Its variables are filled in by the job.
    let tmp = scope.tmpdir.as_ref().map(|path| path.replace('$', ""));
    for path in [base, expand("$HOME").ok().as_deref(), tmp.as_deref()].into_iter().flatten() {
        mountable(path, runtime)?;
    }
    let is_for_driver = |name: &str| name.starts_with("NVIDIA_") || name.starts_with("MELLANOX_");
    let driver_variables = task.variables.plain().filter(|(name, _)| is_for_driver(name));
    let (mut login, mut own) = (
        None,
        Image {
            name: image.clone(),
            cached: None,
            pull_after: 0,
            registry: String::new(),
            mounts: mounts(task, scope, runtime, &expand)?,
            driver_variables: driver_variables
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        },
    );
    if let Some(below) = image.strip_prefix("~/") {
        own.name = format!("{}/{below}", expand("$HOME")?);
    } else if let Some(reference) = Reference::parse(image).filter(|_| !is_image_file(image)) {
        let given = Login::of(&task.variables)?;
        let reference = reference.on_server(given.as_ref());
        login = given.filter(|login| login.host == reference.host() && !login.user.is_empty());
        own.registry.extend(login.as_ref().map(|login| login.host.as_str()));
        own.name = spell(&reference, runtime, scope);
        let directory = match &scope.image_cache {
            Some(ImageCache::Off) => None,
            Some(ImageCache::At(path)) => Some(expand(path)?),
            None => {
                Some(base.map(|base| format!("{base}/")).unwrap_or_default() + ".towline/images")
            }
        };
        own.cached = directory.map(|path| format!("{path}/{}", reference.key()));
    }
    Ok(Some(Container { runtime, image: own, login }))
}

fn spell(reference: &Reference, runtime: Runtime, scope: &Scope) -> String {
    match runtime {
        Runtime::Pyxis => reference.for_enroot(scope.docker_style_uris == Some(true)),
        Runtime::Apptainer => format!("docker://{}", reference.for_docker()),
    }
}

/// What follows srun's options to run a command in a container that is then thrown away.
pub fn one_off(image: &str, runtime: Runtime, scope: &Scope) -> String {
    let reference = Reference::parse(image).filter(|_| !is_image_file(image));
    let image = reference.map_or(image.into(), |reference| spell(&reference, runtime, scope));
    match runtime {
        Runtime::Pyxis => shell::join([format!("--container-image={image}")]),
        Runtime::Apptainer => shell::join(["sh", "-c", TRY_APPTAINER, &image]),
    }
}

fn mounts(
    task: &Task,
    scope: &Scope,
    runtime: Runtime,
    expand: impl Fn(&str) -> Result<String>,
) -> Result<Vec<String>> {
    let mut all = scope.container_mounts.clone();
    all.extend(
        task.volumes.iter().filter_map(|volume| Some((volume.path.clone(), volume.host.clone()?))),
    );
    for mount in task.storage() {
        mountable(&mount.destination.in_container(), runtime)?;
        if let Storage::Store { below, .. } = &mount.storage {
            mountable(below, runtime)?;
        }
    }
    let mut mounts = Vec::new();
    for (inside, host) in all {
        let (from, to) = (expand(&host.host_path)?, expand(&inside)?);
        if ["/root", "/root/sky_workdir"].contains(&to.as_str()) {
            return Err(Error::new(format!("a mount at {to} would hide the workdir"))
                .hint("mount it at another path, such as /data"));
        }
        let mode = if host.writable { "" } else { ":ro" };
        mounts.push(format!("{}:{}{mode}", mountable(&from, runtime)?, mountable(&to, runtime)?));
    }
    Ok(mounts)
}

/// Pyxis writes its mounts into a shell script, between double quotes.
fn mountable(path: &str, runtime: Runtime) -> Result<&str> {
    if path.contains(|c: char| c.is_whitespace() || ",:\\#$`\"".contains(c)) {
        return Err(Error::new(format!("{runtime} cannot mount `{path}`")).hint(
            "use a path without spaces or any of , : \\ # $ ` \" such as a link to it; the setting `workdir` moves Towline's own",
        ));
    }
    Ok(path)
}

impl Image {
    pub(super) fn render(&self) -> String {
        let cached = self.cached.as_deref().unwrap_or_default();
        let home = if cached.is_empty() || cached.starts_with('/') { "" } else { "$HOME/" };
        let mut text = assign("image", &self.name)
            + &format!(
                "image_cached={home}{}\nimage_after={}\n",
                shell::quote(cached),
                self.pull_after
            )
            + &assign("registry", &self.registry)
            + &format!("mounts=({})\n", shell::join(&self.mounts))
            + "# shellcheck disable=SC2034\nusual_capabilities=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}\nunset NVIDIA_DRIVER_CAPABILITIES\n";
        text.extend(self.driver_variables.iter().map(|(name, value)| export(name, value)));
        text
    }
}

impl Container {
    /// The image's path, if it is a file on the cluster.
    pub fn file(&self) -> Option<&str> {
        Some(self.image.name.as_str()).filter(|image| image.starts_with('/'))
    }

    /// A script that fills the cache from the host that runs it, and reports on descriptor 8.
    pub fn import_script(&self) -> Option<String> {
        self.image.cached.as_ref()?;
        let [own, image, _] = scripts(self.runtime);
        Some(format!(
            "{}{}{own}{image}report() {{ echo \"$*\" >&8; }}\non_progress=report\n\
             run=$(mktemp -d 2>/dev/null || mktemp -d -p /tmp) || exit\ntrap 'drop_claim; rm -rf --one-file-system \"$run\"' EXIT\nfetch_image && [[ $image == /* ]]",
            self.image.render(),
            self.login.as_ref().map(login_lines).unwrap_or_default(),
        ))
    }
}

pub(super) fn scripts(runtime: Runtime) -> [&'static str; 3] {
    let own = match runtime {
        Runtime::Pyxis => part!("pyxis"),
        Runtime::Apptainer => part!("apptainer"),
    };
    [own, part!("image"), part!("container")]
}

fn login_lines(login: &Login) -> String {
    assign(LOGIN_VARIABLES[0], &login.user) + &assign(LOGIN_VARIABLES[1], &login.password)
}

/// A command that leaves the registry's password for the batch script, in the current directory.
/// The umask must be 077.
pub fn write_login(login: &Login) -> String {
    format!(
        "mkdir registry && printf %s {} >registry/secrets || exit\n",
        shell::quote(&login_lines(login))
    )
}
