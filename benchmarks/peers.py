"""The peers' side of each benchmark. It runs in their own environment, and no clock includes an import."""

import json
import sys
import time

import numpy as np


def radiomics(grey_file: str) -> float:
    """Seconds for the whole mask, extrapolated from a cube of 27,000 voxels at its centre."""
    import SimpleITK as sitk
    from radiomics.glcm import RadiomicsGLCM

    grey = np.load(grey_file)
    cube = grey[tuple(slice(side // 2 - 15, side // 2 + 15) for side in grey.shape)]
    image, mask = sitk.GetImageFromArray(cube.astype(float)), sitk.GetImageFromArray((cube >= 0).astype("u1"))
    start = time.perf_counter()
    maps = RadiomicsGLCM(image, mask, voxelBased=True, kernelRadius=2, binWidth=1, weightingNorm="no_weighting")
    for name in [
        "JointAverage",
        "SumSquares",
        "Contrast",
        "DifferenceAverage",
        "Idm",
        "JointEnergy",
        "MaximumProbability",
        "JointEntropy",
    ]:
        maps.enableFeatureByName(name)
    maps.execute()
    return (time.perf_counter() - start) * (grey >= 0).sum() / (cube >= 0).sum()


def bctpy(matrix_file: str) -> float:
    """Seconds with 100 random graphs a sparsity, extrapolated from 3."""
    import bct

    matrix, total = np.loadtxt(matrix_file).clip(0), 0.0
    for sparsity in np.arange(1, 11) / 20:
        start = time.perf_counter()
        graph = bct.binarize(bct.threshold_proportional(matrix, sparsity))
        bct.clustering_coef_bu(graph), bct.efficiency_bin(graph), bct.efficiency_bin(graph, True)
        bct.assortativity_bin(graph), np.linalg.eigvalsh(np.diag(graph.sum(0)) - graph)
        middle = time.perf_counter()
        for seed in range(3):
            rewired = bct.randmio_und(graph, 2, seed)[0]
            bct.clustering_coef_bu(rewired), bct.efficiency_bin(rewired)
        total += middle - start + (time.perf_counter() - middle) * 100 / 3
    return total


def _strip(head: str, out: str) -> float:
    from deepbet.bet import BrainExtraction

    network = BrainExtraction(no_gpu=True)
    start = time.perf_counter()
    network.run(head, brain_path=out)
    return time.perf_counter() - start


def ants_chain(head: str, template: str, out: str) -> float:
    """deepbet, then ANTsPy's N4, denoising and affine at their defaults."""
    import ants

    stripping, start = _strip(head, out), time.perf_counter()
    brain = ants.denoise_image(ants.n4_bias_field_correction(ants.image_read(out)))
    ants.image_write(ants.registration(ants.image_read(template), brain, "Affine")["warpedmovout"], out)
    return stripping + time.perf_counter() - start


def ants_corrections(brain: str, out: str) -> None:
    import ants

    image = ants.image_read(brain)
    mask = ants.get_mask(image, 1e-6, cleanup=0)
    ants.image_write(ants.denoise_image(ants.n4_bias_field_correction(image, mask=mask), mask=mask), out)


def itk_chain(head: str, template: str, out: str, registrar: str) -> float:
    """deepbet, a crop, N4 at a quarter of the size, three steps of curvature flow, then elastix or greedy."""
    import itk
    import SimpleITK as sitk
    from picsl_greedy import Greedy3D

    settings = itk.ParameterObject.New()  # loads ITK's modules
    settings.AddParameterMap(settings.GetDefaultParameterMap("affine", 3))
    settings.SetParameter("AutomaticTransformInitialization", "true")
    settings.SetParameter("AutomaticTransformInitializationMethod", "CenterOfGravity")
    settings.SetParameter("FinalBSplineInterpolationOrder", "1")
    fixed = itk.imread(template, itk.F)
    stripping, start = _strip(head, out), time.perf_counter()
    brain = sitk.ReadImage(out, sitk.sitkFloat32)
    (shapes := sitk.LabelShapeStatisticsImageFilter()).Execute(brain > 0)
    brain = sitk.RegionOfInterest(brain, shapes.GetBoundingBox(1)[3:], shapes.GetBoundingBox(1)[:3])
    n4, small = sitk.N4BiasFieldCorrectionImageFilter(), sitk.Shrink(brain, [4] * 3)
    n4.SetMaximumNumberOfIterations([20] * 3)
    n4.Execute(small, small > 0)
    sitk.WriteImage(
        sitk.CurvatureFlow(brain / sitk.Cast(sitk.Exp(n4.GetLogBiasFieldAsImage(brain)), sitk.sitkFloat32), 0.05, 3),
        out,
    )
    if registrar == "elastix":
        itk.imwrite(itk.elastix_registration_method(fixed, itk.imread(out, itk.F), parameter_object=settings)[0], out)
    else:
        Greedy3D().execute(
            f"-a -dof 12 -i {template} {out} -ia-image-centers -m NCC 2x2x2 -n 100x50x0 -o {out}.mat -V 0"
        )
        Greedy3D().execute(f"-rf {template} -rm {out} {out} -r {out}.mat -V 0")
    return stripping + time.perf_counter() - start


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
