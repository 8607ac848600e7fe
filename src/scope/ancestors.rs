//! Walks up the stop tree, to prune finished ancestors.
//!
//! A job that spawns the next and ends leaves its node between the new job and the root. Such a link
//! can no longer stop anything, and without pruning a chain of them would grow for ever.
//!
//! Invariants:
//! 1. A link is pruned only if its one child is all that holds it. Then no token names it, and none
//!    can come to, so nobody can cancel it.
//! 2. The child is listed in the link's parents before it lets go of the link. So every stop has a
//!    path to the child at every moment. If one of those parents has stopped, the link stays.
//! 3. After a pruning, as many levels may be added as ancestors were left. So the cost for each new
//!    node is constant, and so is the ratio of finished ancestors to live ones.

use std::collections::HashSet;
use std::sync::Arc;

use super::node::Node;

/// The fewest levels between two prunings.
const MIN_LEVELS: usize = if cfg!(all(test, hardstop_loom)) { 1 } else { 8 };

impl Node {
    /// Returns how many levels may be added below before the next pruning: at least one.
    pub(super) fn prune_ancestors_if_due(self: &Arc<Self>) -> usize {
        if !self.shape.is_deep() {
            return MIN_LEVELS;
        }
        match self.read_extras(|extras| extras.levels_until_pruning) {
            Some(levels @ 1..) => levels,
            _ => self.prune_ancestors(),
        }
    }

    #[cold]
    fn prune_ancestors(self: &Arc<Self>) -> usize {
        let mut left: Vec<Arc<Node>> = Vec::new();
        self.visit_ancestors(|node| {
            let is_deep = node.shape.is_deep();
            if is_deep {
                while let Some(link) = node.finished_parent()
                    && node.bypass(&link)
                {}
                left.push(node.clone());
            }
            is_deep
        });
        let levels = left.len().max(MIN_LEVELS);
        for node in left {
            node.with_links(|links| links.extras().levels_until_pruning = levels);
        }
        levels
    }

    /// A parent of this deep node that can only pass on the stops of others.
    fn finished_parent(&self) -> Option<Arc<Node>> {
        let clock = self.clock();
        let is_finished = |parent: &&Arc<Node>| {
            Arc::strong_count(parent) == 1
                && parent.clock() == clock
                && (!parent.shape.owns_limit() || self.limit.at < parent.limit.at)
                && parent.read_extras(|extras| extras.lease.is_some()) != Some(true)
        };
        self.read_extras(|extras| {
            let mut parents = extras.parents.iter().map(|(parent, _)| parent);
            parents.find(is_finished).cloned()
        })?
    }

    /// Replaces the parent `link` with its own parents. `false` if a stop is on its way.
    fn bypass(self: &Arc<Self>, link: &Arc<Node>) -> bool {
        if !link.is_live() || !link.parents().iter().all(|parent| self.add_parent(parent)) {
            return false;
        }
        let removed = self.with_links(|links| {
            let parents = &mut links.extras().parents;
            let index = parents.iter().position(|it| Arc::ptr_eq(&it.0, link))?;
            Some(parents.remove(index))
        });
        if let Some((_, place)) = removed {
            link.unwatch(place);
        }
        true
    }

    /// Calls `visit` once for this node and each ancestor. It says whether to go on to the parents.
    pub(super) fn visit_ancestors(self: &Arc<Self>, mut visit: impl FnMut(&Arc<Node>) -> bool) {
        let (mut unvisited, mut seen) = (vec![self.clone()], HashSet::new());
        while let Some(node) = unvisited.pop() {
            if seen.insert(node.address()) && visit(&node) {
                unvisited.extend(node.parents());
            }
        }
    }
}
