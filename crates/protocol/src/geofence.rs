//! A geofence as written: a GeoJSON FeatureCollection of polygons (RFC 7946).

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::cbor::Raw;
use crate::json::Object;
use crate::text;

/// Members that mapping tools write and that change nothing.
const NOTES: [&str; 5] = ["bbox", "id", "name", "description", "generator"];

/// Metres; farther than any frame reaches, and near enough to keep the arithmetic exact to a micrometre.
const MAX_COORDINATE: f64 = 1e8;

/// A well-formed fence, kept as its author wrote it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Geofence(Raw);

/// What a fence means.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// The frame whose metres the coordinates are in; `None` for longitude and latitude.
    pub frame: Option<String>,
    /// No areas is no fence.
    pub areas: Vec<Area>,
}

/// One polygon.
#[derive(Clone, Debug)]
pub struct Area {
    /// The outline, then the holes.
    pub rings: Vec<Ring>,
    /// The polygon is cut out of the fence.
    pub keep_out: bool,
}

/// The corners of a ring, without the repeated last one.
pub type Ring = Vec<[f64; 2]>;

impl Geofence {
    /// Its size as stored, in bytes.
    pub fn size(&self) -> usize {
        self.0.bytes().len()
    }

    /// The frame and the polygons.
    pub fn shape(&self) -> Result<Shape, String> {
        collection(&self.0.decode().map_err(|error| error.to_string())?)
    }
}

impl Shape {
    /// Every corner of every ring.
    pub fn vertices(&self) -> impl Iterator<Item = &[f64; 2]> {
        self.areas.iter().flat_map(|area| area.rings.iter().flatten())
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Some(([west, south], [east, north])) = self
            .vertices()
            .map(|&corner| (corner, corner))
            .reduce(|([w, s], [e, n]), ([x, y], _)| ([w.min(x), s.min(y)], [e.max(x), n.max(y)]))
        else {
            return f.write_str("no features, and so no fence");
        };
        let keep_outs = self.areas.iter().filter(|area| area.keep_out).count();
        let units = self.frame.as_ref().map_or("longitude and latitude".into(), |frame| format!("metres in `{frame}`"));
        let (areas, vertices) = (self.areas.len() - keep_outs, self.vertices().count());
        write!(
            f,
            "{areas} to stay in, {keep_outs} to keep out of, {vertices} vertices, from ({west}, {south}) to ({east}, {north}) in {units}"
        )
    }
}

impl<'de> Deserialize<'de> for Geofence {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // CBOR is only ever what the gateway itself stored, after this check.
        if !deserializer.is_human_readable() {
            return Raw::deserialize(deserializer).map(Self);
        }
        let written = Value::deserialize(deserializer)?;
        collection(&written).map_err(D::Error::custom)?;
        Ok(Self(Raw::of(&written)))
    }
}

fn collection(value: &Value) -> Result<Shape, String> {
    let members = object(value, "FeatureCollection", &["features", "frame", "crs"])?;
    let frame = match members.get("frame") {
        None | Some(Value::Null) => None,
        Some(Value::String(name)) if !name.is_empty() => Some(name.clone()),
        Some(_) => return Err("`frame` must be a name, such as \"map\"".into()),
    };
    let crs = members.get("crs").map(|crs| crs.pointer("/properties/name").and_then(Value::as_str).unwrap_or(""));
    if frame.is_none() && crs.is_some_and(|name| !name.ends_with("CRS84") && !name.ends_with(":4326")) {
        return Err("`crs` is not WGS 84; export in longitude and latitude, or name a `frame` in metres".into());
    }
    let features = members.get("features").and_then(Value::as_array).ok_or("`features` must be an array")?;
    let mut shape = Shape { frame, areas: Vec::new() };
    for (index, value) in features.iter().enumerate() {
        feature(value, &mut shape).map_err(|fault| format!("features[{index}]: {fault}"))?;
    }
    if !features.is_empty() && shape.areas.iter().all(|area| area.keep_out) {
        return Err("no feature gives an area to stay inside; add a polygon without `keepOut`".into());
    }
    Ok(shape)
}

fn feature(value: &Value, shape: &mut Shape) -> Result<(), String> {
    let members = object(value, "Feature", &["geometry", "properties", "keepOut"])?;
    let properties = members.get("properties").and_then(Value::as_object);
    // Properties are free-form, but a misspelt keep-out would turn a forbidden area into an allowed one.
    for name in properties.into_iter().flat_map(Object::keys) {
        if name != "keepOut" && strsim::osa_distance(&text::excerpt(name, 20).to_lowercase(), "keepout") <= 2 {
            return Err(format!("unknown property `{name}`; did you mean `keepOut`?"));
        }
        if name == "frame" {
            return Err("`frame` belongs on the FeatureCollection".into());
        }
    }
    let mut keep_out = false;
    for flag in [Some(members), properties].into_iter().flatten().filter_map(|holder| holder.get("keepOut")) {
        keep_out |= !flag.is_null() && flag.as_bool().ok_or("`keepOut` must be true or false")?;
    }
    let geometry = members.get("geometry").unwrap_or(&Value::Null);
    let many = geometry.get("type").is_some_and(|kind| kind == "MultiPolygon");
    let geometry = object(geometry, if many { "MultiPolygon" } else { "Polygon" }, &["coordinates"])?;
    let coordinates = geometry.get("coordinates").unwrap_or(&Value::Null);
    for polygon in if many { items(coordinates)? } else { std::slice::from_ref(coordinates) } {
        let rings = items(polygon)?.iter().map(|value| ring(value, shape.frame.is_none()));
        shape.areas.push(Area { rings: rings.collect::<Result<_, _>>()?, keep_out });
    }
    Ok(())
}

fn ring(value: &Value, geographic: bool) -> Result<Ring, String> {
    let mut corners = items(value)?.iter().map(|value| corner(value, geographic)).collect::<Result<Ring, _>>()?;
    if corners.len() < 4 || corners.first() != corners.last() {
        return Err("a ring needs at least four positions, and its last must repeat its first".into());
    }
    corners.pop();
    Ok(corners)
}

fn corner(value: &Value, geographic: bool) -> Result<[f64; 2], String> {
    let numbers = value.as_array().filter(|numbers| numbers.len() <= 3 && numbers.iter().all(Value::is_number));
    let (x, y) = numbers
        .and_then(|numbers| numbers.first()?.as_f64().zip(numbers.get(1)?.as_f64()))
        .ok_or("a position must be two or three numbers, in a ring, in a list of rings")?;
    if geographic && (x.abs() > 180.0 || y.abs() > 90.0) {
        return Err(format!("[{x}, {y}] is not [longitude, latitude]; for metres, give the collection a `frame`"));
    }
    if x.abs().max(y.abs()) > MAX_COORDINATE {
        return Err(format!("a coordinate is over the limit of {MAX_COORDINATE} m"));
    }
    Ok([x, y])
}

fn items(value: &Value) -> Result<&[Value], String> {
    let items = value.as_array().filter(|items| !items.is_empty());
    items.map(Vec::as_slice).ok_or_else(|| "`coordinates` must be a list of rings, each a list of positions".into())
}

fn object<'v>(value: &'v Value, kind: &str, known: &[&'static str]) -> Result<&'v Object, String> {
    let members = value.as_object().filter(|members| members.get("type").is_some_and(|found| found == kind));
    let members = members.ok_or_else(|| format!("expected a GeoJSON object with \"type\": \"{kind}\""))?;
    let names = || known.iter().chain(&NOTES).chain(&["type"]).copied();
    match members.keys().find(|name| !names().any(|known| known == *name)) {
        Some(name) => {
            let nearest = text::nearest(name, names()).unwrap_or_default();
            Err(format!("unknown member `{}`; did you mean `{nearest}`?", text::excerpt(name, 100)))
        }
        None => Ok(members),
    }
}

impl JsonSchema for Geofence {
    fn schema_name() -> Cow<'static, str> {
        "Geofence".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "description": "GeoJSON polygons, less features with `keepOut`. In longitude and latitude, or in metres in `frame`.",
            "type": "object",
            "required": ["type", "features"],
            "properties": {
                "type": { "const": "FeatureCollection" },
                "frame": { "type": ["string", "null"] },
                "features": { "type": "array", "items": { "type": "object" } }
            }
        })
    }
}
