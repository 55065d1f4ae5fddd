//! Finds the sites that a caller's files define, and keeps one `Site` for each.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::add::own_config;
use super::{Site, read_settings};
use crate::base::caller::{Caller, Origin};
use crate::base::error::{Error, Kind, Result};
use crate::base::paths::Paths;
use crate::base::{locked, paths, text};
use crate::model::settings::{Allowed, Scope, Settings, Transport};
use crate::ssh::config::{Config, Local};
use crate::ssh::transport;
use crate::ssh::transport::Access;

/// The site's name for a user who is on a login node and has no sites file.
const HERE: &str = "here";

pub struct Sites {
    paths: Paths,
    known: Mutex<HashMap<(PathBuf, String), Arc<Site>>>,
}

/// A site, or what is wrong with its entry.
#[derive(Clone)]
pub struct Listed {
    pub name: String,
    pub site: Result<Arc<Site>>,
}

impl Sites {
    pub fn new(paths: Paths) -> Self {
        Self { paths, known: Mutex::default() }
    }

    /// The allowed sites, or those of them in `only`. Files are read anew, so edits apply at once.
    pub fn list(&self, caller: &Caller, settings: &Settings, only: &[&str]) -> Result<Vec<Listed>> {
        let file = caller.origin.sites_file();
        let mut all = self.read(caller, settings, &file)?;
        let sandbox = self.read(caller, settings, &self.paths.sandbox_sites())?;
        let fresh: Vec<_> = sandbox
            .into_iter()
            .filter(|own| all.iter().all(|other| other.name != own.name))
            .collect();
        all.extend(fresh);
        if all.is_empty() && is_login_node(&caller.origin) {
            all.push(Listed { name: HERE.into(), site: self.here(caller) });
        }
        if all.is_empty() {
            let problem = if file.exists() { "names no Host" } else { "does not exist" };
            return Err(Error::new(format!("no site is set up: {} {problem}", file.display())).kind(Kind::NoSite).hint(
                "run `tow init`, or describe your cluster's login node there, as in ~/.ssh/config:\n  Host mycluster\n      \
                 HostName login.example.org\n      User me\n      IdentityFile ~/.ssh/id_ed25519\n\
                 or try Towline on this computer with `tow local up`",
            ));
        }
        let names: Vec<String> = all.iter().map(|listed| listed.name.clone()).collect();
        if let Some(name) = only.iter().find(|name| names.iter().all(|known| known != *name)) {
            let near = text::did_you_mean(name, names.iter().map(String::as_str));
            let hint = match *name {
                "local" => "start the sandbox with `tow local up`".into(),
                _ => format!("the sites are {}", text::list(&names)),
            };
            return Err(Error::new(format!("there is no site `{name}`{near}"))
                .kind(Kind::NoSite)
                .hint(hint));
        }
        // Settings may well be for a site that this computer does not have, so only a near miss is told.
        for name in settings.sites().filter(|name| names.iter().all(|known| known != name)) {
            let near = text::closest(name, names.iter().map(String::as_str));
            caller.warn_all(near.map(|near| {
                format!(
                    "cluster_configs names `{name}`, which is not a site; did you mean `{near}`?"
                )
            }));
        }
        all.retain(|listed| only.is_empty() || only.contains(&listed.name.as_str()));
        if let Some(Allowed::Only(allowed)) = &settings.global().allowed_clusters {
            let unknown = allowed.iter().filter(|name| !names.contains(name));
            caller.warn_all(
                unknown.map(|name| format!("allowed_clusters names `{name}`, which is not a site")),
            );
            let asked = text::list(all.iter().map(|listed| &listed.name));
            all.retain(|listed| allowed.contains(&listed.name));
            if all.is_empty() {
                return Err(Error::new(format!("the setting allowed_clusters leaves out {asked}"))
                    .hint("add it there"));
            }
        }
        Ok(all)
    }

    /// The site of an allocation: from the file that it was launched with, if that still has it.
    pub fn get(&self, caller: &Caller, file: &Path, name: &str) -> Result<Arc<Site>> {
        if file.as_os_str().is_empty() {
            return self.here(caller);
        }
        let settings = &read_settings(&self.paths, &Caller::background(caller.origin.clone()))?;
        for file in [file, &caller.origin.sites_file()] {
            let Some(config) = load(file, &caller.origin)? else { continue };
            if config.aliases().iter().any(|alias| alias == name) {
                return self.site(caller, settings, file, &config, name);
            }
        }
        if file == self.paths.sandbox_sites() {
            return Err(
                Error::new("the sandbox is not running").hint("start it with `tow local up`")
            );
        }
        Err(Error::new(format!("the site `{name}` is no longer in {}", file.display()))
            .hint("put its Host back, or forget the allocation with `tow down --purge NAME`"))
    }

    fn read(&self, caller: &Caller, settings: &Settings, file: &Path) -> Result<Vec<Listed>> {
        let Some(config) = load(file, &caller.origin)? else { return Ok(Vec::new()) };
        caller.warn_all(config.warnings.iter().cloned());
        let listed =
            |name: String| Listed { site: self.site(caller, settings, file, &config, &name), name };
        Ok(config.aliases().into_iter().map(listed).collect())
    }

    fn site(
        &self,
        caller: &Caller,
        settings: &Settings,
        file: &Path,
        config: &Config,
        name: &str,
    ) -> Result<Arc<Site>> {
        let origin = &*caller.origin;
        let entry = config.entry(name, &|| own_config(origin), origin)?;
        let files = Settings { files: settings.files.clone(), task: Vec::new() };
        let mut scope = files.resolve(name, None);
        scope.kubernetes.take_if(|_| file == self.paths.sandbox_sites());
        Ok(self.share(Access::new(entry, file.into(), &scope)))
    }

    /// The Slurm of this computer, which no file describes.
    fn here(&self, caller: &Caller) -> Result<Arc<Site>> {
        let entry = Config::default().entry(HERE, &|| Ok(Config::default()), &*caller.origin)?;
        let scope = Scope { transport: Some(Transport::Local), ..Scope::default() };
        Ok(self.share(Access::new(entry, PathBuf::new(), &scope)))
    }

    /// The same site as before, with its connections, unless the way to it has changed.
    fn share(&self, access: Access) -> Arc<Site> {
        let mut known = locked(&self.known);
        let key = (access.file.clone(), access.entry.alias.clone());
        if let Some(site) = known.get(&key).filter(|site| site.pool.access == access) {
            return site.clone();
        }
        let is_sandbox = access.file == self.paths.sandbox_sites();
        let site = Arc::new(Site::new(access, is_sandbox));
        known.insert(key, site.clone());
        site
    }
}

/// A distribution's Slurm with no configuration is only installed, as for the sandbox.
fn is_login_node(origin: &Origin) -> bool {
    let mut directories = std::env::split_paths(origin.var("PATH").unwrap_or_default());
    let Some(directory) = directories.find(|directory| directory.join("sbatch").is_file()) else {
        return false;
    };
    let usual =
        ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf"];
    origin.var("SLURM_CONF").or(origin.var("SLURM_CONF_SERVER")).is_some()
        || usual.iter().any(|path| Path::new(path).exists())
        || !["/usr/bin", "/bin"].map(Path::new).contains(&directory.as_path())
}

pub(super) fn load(file: &Path, origin: &Origin) -> Result<Option<Config>> {
    read(file)?.map(|text| Config::parse(file, &text, origin)).transpose()
}

/// OpenSSH does not mind what bytes a comment holds, so neither does this.
pub(super) fn read(file: &Path) -> Result<Option<String>> {
    Ok(paths::read_small(file)?.map(|bytes| text::decode_lossy(&bytes)))
}

impl Local for Origin {
    fn home(&self) -> &Path {
        &self.home
    }

    fn user(&self) -> String {
        paths::user_name()
    }

    fn uid(&self) -> u32 {
        nix::unistd::geteuid().as_raw()
    }

    fn hostname(&self) -> String {
        nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
    }

    fn var(&self, name: &str) -> Option<String> {
        self.env.get(name).cloned()
    }

    fn include(&self, pattern: &Path) -> Result<Vec<(PathBuf, String)>> {
        let found = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
        found
            .filter(|path| path.is_file())
            .map(|path| Ok((path.clone(), read(&path)?.unwrap_or_default())))
            .collect()
    }

    fn succeeds(&self, command: &str) -> Result<bool> {
        transport::succeeds(command, self)
    }
}
