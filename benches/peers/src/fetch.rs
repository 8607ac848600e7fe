//! The fetch rows.

use crate::report::Group;

pub(crate) const GROUPS: &[Group] = &[];
