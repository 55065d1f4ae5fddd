//! What all work shares.

use crate::base::paths::Paths;
use crate::site::Sites;
use crate::store::Store;
use crate::store::notices::Notices;
use crate::work::claims::Claims;

pub struct Services {
    pub paths: Paths,
    pub store: Store,
    pub sites: Sites,
    pub claims: Claims,
    pub notices: Notices,
}
