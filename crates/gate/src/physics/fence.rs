//! A geofence as a region in metres, with its boundary indexed.

use std::cell::Cell;

use countersign_protocol::{Area, PhysicalConstraints, Position, Problem, Shape, text};
use i_overlay::core::fill_rule::FillRule;
use i_overlay::core::overlay_rule::OverlayRule;
use i_overlay::float::simplify::SimplifyShape;
use i_overlay::float::single::SingleFloatOverlay;
use rstar::{AABB, Envelope, RTree, RTreeObject, SelectionFunction};

use super::geometry::{self, Point, Segment};
use crate::Refusal;

const FIELD: &str = "physicalConstraints.geofence";

/// Metres. A point this close to the boundary is on it, and so inside.
const TOLERANCE: f64 = 1e-7;

/// A degree of latitude at the equator, where it is shortest.
const METRES_PER_DEGREE: f64 = 110_574.0;

/// Merging polygons takes time in proportion to their crossings, which can be the square of their edges.
const MAX_CROSSINGS: usize = 200_000;
const MAX_NEIGHBOURING_EDGES: usize = 20_000_000;

/// A fence may take this much for each vertex that it may have, and this much for its notes.
const BYTES_PER_VERTEX: usize = 24;
const BYTES_OF_NOTES: usize = 256 << 10;

type Polygons = Vec<Vec<Vec<Point>>>;

pub(crate) struct Fence {
    frame: Option<String>,
    /// Metres in one unit of each coordinate. For degrees it errs low, so that no clearance is overestimated.
    scale: Point,
    polygons: Polygons,
    boundary: RTree<Segment>,
}

/// How many edges and boxes of edges a check may still look at. Once none are left, its answers mean nothing.
pub(crate) struct Steps(Cell<usize>);

/// Selects the edges in the boxes that `wanted` accepts, a step for each look.
struct Search<'a, F>(&'a Steps, F);

impl Steps {
    /// About a millisecond's worth, for a check that everyone else waits for.
    pub(crate) fn in_order() -> Self {
        Self(Cell::new(50_000))
    }

    /// About a second's worth, for a check that holds up nobody else.
    pub(super) fn apart() -> Self {
        Self(Cell::new(50_000_000))
    }

    /// Refuses if the steps have run out.
    pub(super) fn check(&self) -> Result<(), Refusal> {
        let message =
            "the geofence has too many edges along this motion for it to be checked; simplify the fence there";
        if self.0.get() > 0 { Ok(()) } else { Err(Refusal::circumstance("geofence_too_intricate", message)) }
    }

    fn take(&self) -> bool {
        self.0.replace(self.0.get().saturating_sub(1)) > 0
    }
}

impl<F: Fn(&AABB<Point>) -> bool> SelectionFunction<Segment> for Search<'_, F> {
    fn should_unpack_parent(&self, envelope: &AABB<Point>) -> bool {
        self.0.take() && self.1(envelope)
    }

    fn should_unpack_leaf(&self, edge: &Segment) -> bool {
        self.should_unpack_parent(&edge.envelope())
    }
}

/// Refuses constraints whose fence is too large or cannot be compiled.
pub fn check_limits(constraints: &PhysicalConstraints, max_vertices: usize) -> Result<(), Problem> {
    let shape = constraints.geofence.as_ref().and_then(|fence| fence.shape().ok());
    let max_bytes = max_vertices.saturating_mul(BYTES_PER_VERTEX).saturating_add(BYTES_OF_NOTES);
    match shape.map_or(0, |shape| shape.vertices().count()) {
        count if count > max_vertices => {
            Err(Problem::invalid(FIELD, format!("{count} vertices are over the limit of {max_vertices}")))
        }
        _ if constraints.geofence.as_ref().is_some_and(|fence| fence.size() > max_bytes) => {
            Err(Problem::invalid(FIELD, format!("it is over the limit of {max_bytes} bytes; shorten its notes")))
        }
        _ => Fence::compile(constraints).map(drop),
    }
}

impl Fence {
    /// The fence of these constraints, if they have one.
    pub(crate) fn compile(constraints: &PhysicalConstraints) -> Result<Option<Self>, Problem> {
        let shape = constraints.geofence.as_ref().map(|fence| fence.shape()).transpose();
        let shape = shape.map_err(|fault| Problem::invalid(FIELD, fault))?.filter(|shape| !shape.areas.is_empty());
        shape.map(Self::new).transpose().map_err(|fault| Problem::invalid(FIELD, fault))
    }

    fn new(mut shape: Shape) -> Result<Self, String> {
        let farthest_latitude = shape.vertices().map(|&[_, latitude]| latitude.abs()).fold(0.0, f64::max).min(89.9);
        let scale = match shape.frame {
            Some(_) => [1.0, 1.0],
            None => [METRES_PER_DEGREE * farthest_latitude.to_radians().cos(), METRES_PER_DEGREE],
        };
        shape
            .areas
            .iter_mut()
            .flat_map(|area| area.rings.iter_mut().flatten())
            .for_each(|point| *point = scaled(*point, scale));
        check_crossings(&shape.areas)?;
        let union = |keep_out| {
            shape.areas.iter().filter(|area| area.keep_out == keep_out).flat_map(region).collect::<Polygons>()
        };
        let polygons = union(false).overlay_as::<i64>(&union(true), OverlayRule::Difference, FillRule::NonZero);
        if polygons.is_empty() {
            return Err("it encloses no area".into());
        }
        let boundary = RTree::bulk_load(polygons.iter().flatten().flat_map(|ring| geometry::edges(ring)).collect());
        Ok(Self { frame: shape.frame, scale, polygons, boundary })
    }

    /// A position in this fence's metres, if it is of the fence's kind and frame.
    pub(super) fn locate(&self, position: &Position) -> Result<Point, String> {
        let Position { x, y, longitude, latitude, .. } = *position;
        match (&self.frame, x.zip(y), longitude.zip(latitude)) {
            (Some(frame), Some((x, y)), None) => {
                match position.frame.as_deref().filter(|named| !named.is_empty() && named != frame) {
                    None => Ok([x, y]),
                    Some(named) => Err(format!(
                        "it is in the frame `{}`, and the geofence is in `{frame}`",
                        text::excerpt(named, 64)
                    )),
                }
            }
            (None, None, Some((longitude, latitude))) => Ok(scaled([longitude, latitude], self.scale)),
            (Some(frame), ..) => {
                Err(format!("the geofence is in metres in `{frame}`, so it must have `x` and `y` alone"))
            }
            (None, ..) => Err("the geofence is geographic, so it must have `longitude` and `latitude` alone".into()),
        }
    }

    /// Every outline and hole, in this fence's metres.
    pub(super) fn rings(&self) -> impl Iterator<Item = &Vec<Point>> {
        self.polygons.iter().flatten()
    }

    pub(super) fn edges(&self) -> usize {
        self.boundary.size()
    }

    pub(super) fn contains(&self, point: Point, steps: &Steps) -> bool {
        let [x, y] = point;
        let crosses = |edge: &&Segment| {
            let ([ax, ay], [bx, by]) = (edge.from, edge.to);
            (ay > y) != (by > y) && x < ax + (y - ay) / (by - ay) * (bx - ax)
        };
        let ray = AABB::from_corners(point, [f64::MAX, y]);
        let on_ray = Search(steps, |envelope: &AABB<Point>| envelope.intersects(&ray));
        self.boundary.locate_with_selection_function(on_ray).filter(crosses).count() % 2 == 1
            || self.is_near(&Segment::new(point, point), TOLERANCE, steps)
    }

    /// Whether a disc of `radius` stays inside all along `path`, which starts inside.
    pub(super) fn admits(&self, path: &Segment, radius: f64, steps: &Steps) -> bool {
        // Far outside any fence, and where the arithmetic would overflow.
        if !path.to.into_iter().chain([radius]).all(|number| number.abs() < 1e12) {
            return false;
        }
        if radius > 2.0 * TOLERANCE {
            return !self.is_near(path, radius - TOLERANCE, steps);
        }
        // A point may touch the boundary, so look at each stretch between two touches.
        let mut touches = vec![0.0, 1.0];
        for edge in self.edges_near(path, TOLERANCE, steps) {
            touches.extend(geometry::crossing(path, edge));
            if geometry::distance(path, edge.from) <= TOLERANCE {
                touches.push(geometry::nearest_fraction(path, edge.from));
            }
        }
        touches.sort_by(f64::total_cmp);
        touches.array_windows().all(|[start, end]| self.contains(geometry::along(path, (start + end) / 2.0), steps))
    }

    /// Whether all of `inner` lies in this fence.
    pub(crate) fn encloses(&self, inner: &Self) -> bool {
        let ([x, y], [inner_x, inner_y]) = (self.scale, inner.scale);
        let mut polygons = inner.polygons.clone();
        polygons.iter_mut().flatten().flatten().for_each(|point| *point = scaled(*point, [x / inner_x, y / inner_y]));
        let edges = RTree::bulk_load(polygons.iter().flatten().flat_map(|ring| geometry::edges(ring)).collect());
        let mut neighbours = edges.intersection_candidates_with_other_tree(&self.boundary);
        let crossings = neighbours
            .by_ref()
            .take(MAX_NEIGHBOURING_EDGES)
            .filter(|(a, b)| geometry::crossing(a, b).is_some())
            .count();
        if self.frame != inner.frame || crossings > MAX_CROSSINGS || neighbours.next().is_some() {
            return false;
        }
        let outside = polygons.overlay_as::<i64>(&self.polygons, OverlayRule::Difference, FillRule::NonZero);
        // Rounding leaves slivers along shared edges.
        outside.iter().flatten().map(|ring| geometry::signed_area(ring)).sum::<f64>().abs() < 1e-6
    }

    fn is_near(&self, path: &Segment, distance: f64, steps: &Steps) -> bool {
        self.edges_near(path, distance, steps).any(|edge| geometry::separation(path, edge) < distance)
    }

    /// Every edge within `distance` of `path`, and a few more.
    fn edges_near(&self, path: &Segment, distance: f64, steps: &Steps) -> impl Iterator<Item = &Segment> {
        /// More than the rounding of the longest path.
        const MARGIN: f64 = 1e-3;
        let around = geometry::surrounding(path, distance);
        // The box around a long, slanting path holds much that is nowhere near it.
        let may_be_near = move |envelope: &AABB<Point>| {
            let (centre, corner) = (envelope.center(), envelope.upper());
            let reach = distance + MARGIN + geometry::distance(&Segment::new(corner, corner), centre);
            envelope.intersects(&around) && geometry::distance(path, centre) <= reach
        };
        self.boundary.locate_with_selection_function(Search(steps, may_be_near))
    }
}

fn scaled([x, y]: Point, [x_scale, y_scale]: Point) -> Point {
    [x * x_scale, y * y_scale]
}

/// The outline less the holes, whichever way each was drawn.
fn region(area: &Area) -> Polygons {
    let Some((outline, holes)) = area.rings.split_first() else { return Polygons::new() };
    let filled = |ring: &Vec<Point>| ring.simplify_shape_as::<i64>(FillRule::NonZero);
    if holes.is_empty() {
        return filled(outline);
    }
    filled(outline).overlay_as::<i64>(
        &holes.iter().flat_map(filled).collect::<Polygons>(),
        OverlayRule::Difference,
        FillRule::NonZero,
    )
}

/// Refuses a ring that crosses itself, whose inside is ambiguous, and a tangle that would take long to merge.
fn check_crossings(areas: &[Area]) -> Result<(), String> {
    let rings = areas.iter().flat_map(|area| &area.rings).enumerate();
    let edges = rings.flat_map(|(index, ring)| {
        geometry::edges(ring).map(move |edge| rstar::primitives::GeomWithData::new(edge, index))
    });
    let tree = RTree::bulk_load(edges.collect());
    let pairs = tree.iter().flat_map(|a| tree.locate_in_envelope_intersecting(a.envelope()).map(move |b| (a, b)));
    let mut crossings = 0;
    for (seen, (a, b)) in pairs.enumerate() {
        if geometry::crossing(a.geom(), b.geom()).is_some() {
            if a.data == b.data {
                return Err(format!("ring {} crosses itself; list its corners in order around it", a.data + 1));
            }
            crossings += 1;
        }
        if crossings > MAX_CROSSINGS || seen > MAX_NEIGHBOURING_EDGES {
            return Err(format!(
                "it is too tangled: the limit is {MAX_CROSSINGS} crossings and {MAX_NEIGHBOURING_EDGES} pairs of neighbouring edges"
            ));
        }
    }
    Ok(())
}
