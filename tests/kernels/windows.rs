//! Convolution and pooling, against plain loops.

use ninetooth::ops::{self, Conv, Conv1d, Pool, alloc};
use ninetooth::prelude::*;
use ninetooth::{ErrorKind, Result};

use crate::support::*;

/// The stride, the padding and the dilation along one axis.
type Axis = [u16; 3];

/// For each window along an axis, its coordinates up to the end of the padding.
fn windows(length: usize, size: usize, axis: Axis, ceil_mode: bool) -> Vec<Vec<i64>> {
    let [stride, padding, dilation] = axis.map(i64::from);
    let end = length as i64 + padding;
    let span = (size as i64 - 1) * dilation + 1;
    let is_kept = |&start: &i64| match ceil_mode {
        true => start < length as i64 && start - stride + span < end,
        false => start + span <= end,
    };
    let starts = (-padding..).step_by(stride as usize).take_while(is_kept);
    starts
        .map(|start| (start..end.min(start + span)).step_by(dilation as usize).collect())
        .collect()
}

/// The values of a window of an image, with `None` for padding.
fn window_values(image: &[f64], width: usize, rows: &[i64], columns: &[i64]) -> Vec<Option<f64>> {
    let value = |y: i64, x: i64| {
        let is_inside = y >= 0 && (0..width as i64).contains(&x);
        is_inside.then(|| image.get(y as usize * width + x as usize).copied())?
    };
    rows.iter().flat_map(|&y| columns.iter().map(move |&x| value(y, x))).collect()
}

fn convolved(
    (x, [n, c, h, w]): (&[f64], [usize; 4]),
    (weight, [k, per_group, r, s]): (&[f64], [usize; 4]),
    bias: &[f64],
    axes: [Axis; 2],
) -> Vec<f64> {
    let rows = windows(h, r, axes[0], false);
    let columns = windows(w, s, axes[1], false);
    let element = |at: Vec<usize>| {
        let group = at[1] / (k / (c / per_group));
        let channels = x.chunks(h * w).skip(at[0] * c + group * per_group).take(per_group);
        let taps =
            channels.flat_map(|image| window_values(image, w, &rows[at[2]], &columns[at[3]]));
        let filter = &weight[at[1] * per_group * r * s..];
        bias[at[1]] + taps.zip(filter).map(|(x, weight)| x.unwrap_or(0.0) * weight).sum::<f64>()
    };
    positions(&[n, k, rows.len(), columns.len()]).map(element).collect()
}

/// Checks images of both layouts, for some channels, filters and groups.
fn check_conv2d(device: &Device, [c, k, groups]: [usize; 3], axes: [Axis; 2]) -> Result<()> {
    println!("{c} channels, {k} filters, {groups} groups, {axes:?}");
    let image = [2, c, 7, 9];
    let filter = [k, c / groups, 3, 2];
    let x = digits::<f16>(device, &image, 1)?;
    let weight = digits(device, &filter, 2)?;
    let bias = digits(device, &[k], 3)?;
    let [stride, padding, dilation] = [0, 1, 2].map(|setting| axes.map(|axis| axis[setting]));
    let conv = Conv::default().stride(stride).padding(padding).dilation(dilation).groups(groups);
    let expected =
        convolved((&values(&x)?, image), (&values(&weight)?, filter), &values(&bias)?, axes);
    let down = windows(7, 3, axes[0], false).len();
    let across = windows(9, 2, axes[1], false).len();
    for x in [channels_last(&x)?, x] {
        let out = alloc::conv2d(&x, &weight, Some(&bias), conv)?;
        assert_eq!(out.shape(), [2, k, down, across]);
        assert_same(&out, expected.iter().copied());
    }
    Ok(())
}

const SETTINGS: [[Axis; 2]; 3] =
    [[[1, 0, 1], [1, 0, 1]], [[2, 1, 1], [1, 2, 2]], [[1, 2, 2], [3, 0, 1]]];

#[test]
fn conv2d_has_stride_padding_and_dilation() {
    on_each_device(|device| {
        let mut cases = [16, 8, 3].into_iter().zip(SETTINGS);
        cases.try_for_each(|(c, axes)| check_conv2d(device, [c, 20, 1], axes))
    });
}

#[test]
fn conv2d_of_one_pixel_leaves_its_images_as_they_lie() {
    on_each_device(|device| {
        let (image, filter) = ([3, 24, 12, 22], [20, 24, 1, 1]);
        let x = digits::<f16>(device, &image, 1)?;
        let (weight, bias) = (digits(device, &filter, 2)?, digits(device, &[20], 3)?);
        let convolve = || alloc::conv2d(&x, &weight, Some(&bias), Conv::default());
        let [images, filters] = [values(&x)?, values(&weight)?];
        let expected =
            convolved((&images, image), (&filters, filter), &values(&bias)?, SETTINGS[0]);
        assert_same(&convolve()?, expected);
        assert_eq!(device.report(|| convolve().map(drop))?.len(), 1);
        Ok(())
    });
}

#[test]
fn conv2d_has_groups() {
    on_each_device(|device| {
        let mut cases = [[32, 32, 2], [12, 20, 4], [9, 3, 3]].into_iter().zip(SETTINGS);
        cases.try_for_each(|(sizes, axes)| check_conv2d(device, sizes, axes))
    });
}

#[test]
fn conv2d_may_be_depthwise() {
    on_each_device(|device| {
        let mut cases = [[5, 5, 5], [16, 16, 16], [4, 12, 4]].into_iter().zip(SETTINGS);
        cases.try_for_each(|(sizes, axes)| check_conv2d(device, sizes, axes))
    });
}

#[test]
fn conv1d_slides_along_a_sequence() {
    on_each_device(|device| {
        for (groups, axis) in [(1, [2, 1, 1]), (2, [1, 0, 3]), (8, [1, 3, 1])] {
            let x = digits::<f32>(device, &[3, 8, 41], 1)?;
            let weight = digits(device, &[8, 8 / groups, 4], 2)?;
            let [stride, padding, dilation] = axis;
            let conv = Conv1d::default().stride(stride).padding(padding).dilation(dilation);
            let out = alloc::conv1d(&x, &weight, None, conv.groups(groups))?;
            assert_eq!(out.shape(), [3, 8, windows(41, 4, axis, false).len()]);
            let sequences = (&values(&x)?[..], [3, 8, 1, 41]);
            let filters = (&values(&weight)?[..], [8, 8 / groups, 1, 4]);
            assert_same(&out, convolved(sequences, filters, &[0.0; 8], [[1, 0, 1], axis]));
        }
        Ok(())
    });
}

#[test]
fn groups_must_divide_the_channels_and_the_filters() -> Result<()> {
    let device = hardware();
    let zeros = |shape: &[usize]| Tensor::<f32>::zeros(&device, shape).unwrap();
    let conv1d = |x: &[usize], weight: &[usize], groups| {
        alloc::conv1d(&zeros(x), &zeros(weight), None, Conv1d::default().groups(groups))
    };
    assert_refused(conv1d(&[1, 6, 5], &[4, 2, 3], 3), ErrorKind::Shape, &["3 equal groups"]);
    assert_refused(conv1d(&[1, 6, 5], &[4, 2, 3], 2), ErrorKind::Shape, &["channels differ"]);
    assert_refused(conv1d(&[1, 6, 5], &[4, 2, 3], 0), ErrorKind::Shape, &["0 equal groups"]);
    assert_refused(conv1d(&[6, 5], &[4, 6, 3], 1), ErrorKind::Shape, &["[n, c, length]"]);
    assert_eq!(conv1d(&[1, 2, 5], &[0, 1, 3], 2)?.shape(), [1, 0, 3]);
    assert_same(&conv1d(&[1, 0, 5], &[2, 0, 3], 2)?, [0.0; 6]);
    Ok(())
}

/// Checks the maxima and the means of the windows of each image, which are given for each axis.
#[track_caller]
fn assert_pooled(
    [maxima, means]: [Tensor<f32>; 2],
    x: &Tensor<f32>,
    [rows, columns]: [Vec<Vec<i64>>; 2],
) -> Result<()> {
    let &[n, c, height, width] = x.shape() else { panic!("these are not images") };
    let shape = [n, c, rows.len(), columns.len()];
    assert_eq!([maxima.shape(), means.shape()], [shape; 2]);
    let inputs = values(x)?;
    let window = |at: Vec<usize>| {
        let image = inputs.chunks(height * width).nth(at[0] * c + at[1]).unwrap();
        window_values(image, width, &rows[at[2]], &columns[at[3]])
    };
    let all: Vec<_> = positions(&shape).map(window).collect();
    let largest =
        |window: &Vec<_>| window.iter().flatten().copied().fold(f64::NEG_INFINITY, f64::max);
    assert_same(&maxima, all.iter().map(largest));
    assert_close(
        &means,
        all.iter().map(|window| window.iter().flatten().sum::<f64>() / window.len() as f64),
    );
    Ok(())
}

#[test]
fn pooling_has_padding_dilation_and_ceiling_mode() {
    on_each_device(|device| {
        let x = Tensor::<f32>::randn(device, [2, 3, 9, 11], 1)?;
        for (size, axes, ceil_mode) in [
            ([2, 2], [[2, 0, 1], [2, 0, 1]], false),
            ([3, 3], [[2, 1, 1], [1, 1, 1]], false),
            ([9, 11], [[1, 0, 1], [1, 0, 1]], false),
            ([1, 4], [[3, 0, 1], [2, 2, 1]], false),
            ([3, 2], [[1, 1, 2], [2, 0, 3]], false),
            ([2, 3], [[2, 0, 1], [3, 1, 1]], true),
            ([3, 2], [[4, 1, 2], [2, 1, 1]], true),
            ([10, 1], [[2, 0, 1], [4, 0, 1]], true),
        ] {
            println!("{size:?} {axes:?} {ceil_mode}");
            let [stride, padding, dilation] =
                [0, 1, 2].map(|setting| axes.map(|axis| axis[setting]));
            let pool = Pool::new(size)
                .stride(stride)
                .padding(padding)
                .dilation(dilation)
                .ceil_mode(ceil_mode);
            let along = |axis: usize| {
                windows(x.shape()[2 + axis], size[axis].into(), axes[axis], ceil_mode)
            };
            assert_pooled(
                [alloc::max_pool2d(&x, pool)?, alloc::avg_pool2d(&x, pool)?],
                &x,
                [0, 1].map(along),
            )?;
        }
        assert_refused(
            alloc::max_pool2d(&x, Pool::new([10, 2])),
            ErrorKind::Shape,
            &["no window fits"],
        );
        assert_refused(
            ops::max_pool2d(&x, Pool::new([2, 2]), &mut Tensor::empty(device, [2, 3, 5, 4])?),
            ErrorKind::Shape,
            &["down"],
        );
        Ok(())
    });
}

#[test]
fn adaptive_pooling_gives_any_size() {
    on_each_device(|device| {
        let x = Tensor::<f32>::randn(device, [2, 3, 9, 14], 1)?;
        for (x, sizes) in [(channels_last(&x)?, [[1, 1], [4, 5]]), (x, [[3, 2], [11, 1]])] {
            for size in sizes {
                let along = |axis: usize| {
                    let scale = x.shape()[2 + axis] as f64;
                    let edge = |index: usize| index as f64 * scale / size[axis] as f64;
                    let window =
                        |index| (edge(index) as i64..edge(index + 1).ceil() as i64).collect();
                    (0..size[axis]).map(window).collect()
                };
                let pooled =
                    [alloc::adaptive_max_pool2d(&x, size)?, alloc::adaptive_avg_pool2d(&x, size)?];
                assert_pooled(pooled, &x, [0, 1].map(along))?;
            }
            assert_eq!(alloc::adaptive_avg_pool2d(&x, [0, 2])?.shape(), [2, 3, 0, 2]);
            let refused = alloc::adaptive_avg_pool2d(&x.slice(2, ..0)?, [1, 1]);
            assert_refused(refused, ErrorKind::Shape, &["not empty"]);
        }
        Ok(())
    });
}
